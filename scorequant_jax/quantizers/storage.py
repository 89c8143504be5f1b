"""Serialization of a quantizer's fields. docs/rule-files.md specifies the format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from scorequant_jax import __version__
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax.criteria.base import Criterion
from scorequant_jax.criteria.determinant import DOptimality, ProfiledDOptimality
from scorequant_jax.criteria.spectrum import AOptimality, EOptimality
from scorequant_jax.criteria.trace import NormalizedTrace
from scorequant_jax.quantizers import validation
from scorequant_jax.quantizers.archive import Archive, explain_load_errors, write_archive
from scorequant_jax.quantizers.scorequant_format import read_scorequant_fields
from scorequant_jax.quantizers.validation import check_column_count, check_metric, check_shape

FORMAT, VERSION = "scorequant-jax rule", 1
_REQUIRED, _OPTIONAL = ("origin", "slopes", "offsets"), ("cuts", "centers", "metric", "prior")
_BUILTIN_CRITERIA = DOptimality, ProfiledDOptimality, NormalizedTrace, AOptimality, EOptimality
_CRITERIA = {cls.__name__: cls for cls in _BUILTIN_CRITERIA}


def write_quantizer(path: Path, fields: Mapping[str, Any]) -> None:
    """Write the fields of a `Quantizer`, after checking that `read_quantizer` would accept them."""
    criterion, custom_name = fields["criterion"], fields["_custom_criterion_name"]
    parts = {**fields, "prior": None if criterion is None else criterion.prior}
    arrays = {n: np.asarray(parts[n]) for n in _REQUIRED + _OPTIONAL if parts[n] is not None}
    if not np.isfinite(arrays.get("metric", 0)).all():
        del arrays["metric"]  # it overflows for tiny float32 scores, and prediction does not use it
    manifest = {
        "format": FORMAT,
        "format_version": VERSION,
        "written_by": f"scorequant-jax {__version__}",
        "parameter_names": fields["parameter_names"] and list(fields["parameter_names"]),
        "routed": fields["routed"],
        "score_names": fields["score_names"] and list(fields["score_names"]),
        "criterion": None if criterion is None else _serialize_criterion(criterion, custom_name),
        "provenance": fields["provenance"].to_dict(),
    }
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ContractError("the quantizer cannot be saved: it has a value that is not finite.")
    _validate_fields(manifest, arrays)
    write_archive(path, manifest, arrays)


def read_quantizer(path: Path) -> dict[str, Any]:
    """Read the fields of a `Quantizer` from a file in this format or that of `scorequant` 0.4."""
    with explain_load_errors(f"the quantizer file {path}"):
        archive = Archive(path)
        manifest = archive.manifest
        if "format" not in manifest and "transform" in manifest:
            return read_scorequant_fields(archive)
        archive.check_format(FORMAT, VERSION)
        names = [*_REQUIRED, *(name for name in _OPTIONAL if name in manifest["arrays"])]
        return _validate_fields(manifest, {name: archive.read_array(name) for name in names})


def _serialize_criterion(criterion: Criterion, custom_name: str | None) -> dict[str, Any]:
    """Return the manifest entry. No code is stored, so a custom class maps to a built-in one."""
    bases = (cls for cls in _BUILTIN_CRITERIA if isinstance(criterion, cls))
    stored = criterion.to_dict()
    del stored["prior"]  # stored as prior.npy
    cls, base = type(criterion), next(bases, DOptimality)
    if cls is not base:  # `fitted_for` must differ from `name`, even for a class of the same name
        custom_name = f"custom {cls.__name__}" if cls.__name__ == base.__name__ else cls.__name__
    return stored | {"name": base.__name__, "fitted_for": custom_name or base.__name__}


def _validate_fields(manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    check_shape("slopes", arrays["slopes"], None, None)
    n_bins, n_columns = arrays["slopes"].shape
    check_shape("origin", arrays["origin"], n_columns)
    check_shape("offsets", arrays["offsets"], n_bins)
    routed, centers, cuts = manifest["routed"], arrays.get("centers"), arrays.get("cuts")
    if not isinstance(routed, bool):
        raise ContractError("'routed' must be true or false")
    check_shape("centers", centers, n_bins, None if routed else n_columns)
    n_named = len(manifest["score_names"] or ())  # a hardened layer has no centers
    n_score_columns = (n_named or n_columns) if centers is None else centers.shape[1]
    check_column_count(max(n_columns, n_score_columns))
    check_metric("metric", arrays.get("metric"), n_columns)
    check_metric("prior", arrays.get("prior"), n_score_columns)
    check_shape("cuts", cuts, n_bins - 1)
    if cuts is not None and (n_columns > 1 or (np.diff(cuts) < 0).any()):
        raise ContractError("'cuts' must be ascending, and requires input_dim=1")

    criterion, custom_name, stored = None, None, manifest["criterion"]
    if stored is not None:
        cls = _CRITERIA[stored["name"]]
        interest = [stored["interest"]] if cls is ProfiledDOptimality else []
        options = {"prior": arrays.get("prior"), "mc_uncertainty": stored["mc_uncertainty"]}
        criterion = cls(*interest, **options)._resolve(None, n_score_columns)
        if stored.get("fitted_for", stored["name"]) != stored["name"]:
            custom_name = str(stored["fitted_for"])
    return {name: array for name, array in arrays.items() if name != "prior"} | {
        "criterion": criterion,
        "_custom_criterion_name": custom_name,
        "parameter_names": validation.validate_stored_names(manifest["parameter_names"], n_columns),
        "routed": routed,
        "score_names": validation.validate_stored_names(manifest["score_names"], n_score_columns),
        "provenance": ScoreProvenance(**manifest["provenance"]),
    }
