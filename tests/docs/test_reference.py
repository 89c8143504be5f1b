"""The API reference lists every public name, and documents each one completely."""

import dataclasses
import enum
import inspect
import re
from annotationlib import Format, get_annotations
from pathlib import Path

import pytest

import scorequant_jax as sq
from scorequant_jax._base import typing as type_aliases

REFERENCE = (Path(__file__).resolve().parents[2] / "docs" / "api.md").read_text("utf-8")
PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}".removeprefix("scorequant_jax."): value
    for module in (sq, sq.analysis, sq.nn, sq.plotting, sq.selection)
    for name in module.__all__
    if callable(value := getattr(module, name))
}
# These two match `filters` in mkdocs.yml.
RENDERED_SPECIAL_METHODS = {"__call__", "__add__"}
HIDDEN_MEMBERS = {"status_record"}


def is_rendered(name):
    return name in RENDERED_SPECIAL_METHODS or not (name.startswith("_") or name in HIDDEN_MEMBERS)


def has_section(docstring, title):
    return re.search(rf"^{title}:$", docstring, re.MULTILINE) is not None


def list_documented_names(docstring):
    """Return the names of the entries under `Args:` and `Attributes:`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?:    .*\n?|\n)+)", docstring, re.MULTILINE)
    return re.findall(r"^    \**(\w+)(?: \(.*\))?:", "".join(sections), re.MULTILINE)


def check_parameters(annotations, docstring):
    """Yield a message for each parameter or field that is undocumented or annotated `Any`."""
    documented_names = list_documented_names(docstring)
    for name, annotation in annotations.items():
        if name not in documented_names:
            yield f"{name} is not documented"
        yield from check_annotation(name, annotation)


def check_annotation(name, annotation):
    """Yield a message if `annotation` is `Any`, or a union with `Any`. `dict[str, Any]` passes."""
    outer = str(annotation)
    while (stripped := re.sub(r"\[[^][]*\]", "", outer)) != outer:
        outer = stripped
    if re.search(r"\bAny\b", outer):
        yield f"{name} is annotated {annotation}"


def get_signature(function):
    """Return the annotations of the parameters by name, and that of the return value."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    annotations = {name: value.annotation for name, value in signature.parameters.items()}
    annotations.pop("self", None)
    return annotations, signature.return_annotation


def check_function(function):
    docstring = inspect.getdoc(function) or ""
    annotations, return_annotation = get_signature(function)
    yield from check_parameters(annotations, docstring)
    yield from check_annotation("the return value", return_annotation)
    if str(return_annotation) != "None" and not has_section(docstring, "(?:Returns|Yields)"):
        yield "has no Returns section"


def check_class(cls):
    docstring = inspect.getdoc(cls)
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith(sq.__name__)]
    members = {name: member for base in bases for name, member in vars(base).items()}
    fields = {}
    for base in bases:
        fields |= get_annotations(base, format=Format.STRING)
    if dataclasses.is_dataclass(cls):
        field_names = [field.name for field in dataclasses.fields(cls)]
    else:
        field_names = getattr(cls, "_fields", [])
    annotations = {name: fields[name] for name in field_names if is_rendered(name)}
    # Only a handwritten constructor has parameters that can differ from the fields.
    if any("def __init__(" in inspect.getsource(base) for base in bases):
        docstring += "\n" + inspect.cleandoc(cls.__init__.__doc__ or "")
        annotations = get_signature(cls.__init__)[0]
    yield from check_parameters(annotations, docstring)

    for name in filter(is_rendered, members):
        member = getattr(cls, name, None)
        if name in field_names or isinstance(member, enum.Enum):
            continue
        if isinstance(member, property):
            if not inspect.getdoc(member):
                yield f"{name} has no docstring"
            yield from check_annotation(name, get_signature(member.fget)[1])
        elif inspect.isroutine(member) and inspect.unwrap(member).__module__.startswith(
            sq.__name__
        ):
            yield from (f"{name}: {problem}" for problem in check_function(member))


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_object_is_documented(name):
    value = PUBLIC_OBJECTS[name]
    problems = list(check_class(value) if inspect.isclass(value) else check_function(value))
    if ">>>" not in (value.__doc__ or ""):
        problems.append("has no example")
    assert not problems, "; ".join(problems)


def test_reference_lists_every_public_name():
    listed_names = re.findall(r"^::: scorequant_jax\.(\w+)$", REFERENCE, re.MULTILINE)
    assert sorted(listed_names) == sorted(sq.__all__)


def test_reference_lists_every_type_alias():
    listed_names = re.findall(r"^::: scorequant_jax\._base\.typing\.(\w+)", REFERENCE, re.MULTILINE)
    aliases = re.findall(r"^type (\w+)", inspect.getsource(type_aliases), re.MULTILINE)
    assert sorted(listed_names) == sorted(aliases)
