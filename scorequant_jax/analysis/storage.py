"""The file of an `AnalysisBinning`: a zip archive of a JSON manifest and .npy arrays."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from scorequant_jax import __version__
from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.files import check_writable
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax.analysis.templates import Templates
from scorequant_jax.quantizers.archive import Archive, explain_load_errors, write_archive
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.quantizers.validation import check_shape, validate_stored_names

FORMAT, VERSION = "scorequant-jax analysis", 1
_PARAMETER_FIELDS = "factors", "rates", "rate_asymmetries", "variations"


def build_quantizer(boundaries: Boundaries, names: Names) -> Quantizer:
    """Return a channel's quantizer, which takes the outputs with the column `names`."""
    arrays = {
        k: v if v is None else np.array(v, np.float64) for k, v in boundaries._asdict().items()
    }
    return Quantizer(**arrays, parameter_names=names, routed=True)  # pyright: ignore


def write_binning(path: Path, fields: Mapping[str, Any]) -> None:
    """Write the fields of an `AnalysisBinning`. Users' names appear only in the manifest."""
    check_writable(path, "the binning file")
    templates, quantizers = fields["templates"], list(fields["quantizers"].values())
    arrays = {"yields": templates.yields, "variances": templates.variances}
    arrays |= {x: np.array(list(getattr(templates, x).values()), float) for x in _PARAMETER_FIELDS}
    for index, quantizer in enumerate(quantizers):
        parts = quantizer._boundaries._asdict().items()
        arrays |= {f"{name}_{index}": np.asarray(x) for name, x in parts if x is not None}
    names = quantizers[0].parameter_names
    manifest = {
        "format": FORMAT,
        "format_version": VERSION,
        "written_by": f"scorequant-jax {__version__}",
        "interest": fields["interest"],
        "error_inflation": fields["error_inflation"],
        "output_names": names and list(names),
        "channels": list(templates.channels),
        "processes": list(templates.processes),
        "mc_uncertainty": templates.mc_uncertainty,
    }
    write_archive(
        path, manifest | {x: list(getattr(templates, x)) for x in _PARAMETER_FIELDS}, arrays
    )


def read_binning(path: Path) -> dict[str, Any]:
    """Read the fields of an `AnalysisBinning`."""
    with explain_load_errors(f"the binning file {path}"):
        return _read_fields(Archive(path))


def _read_fields(archive: Archive) -> dict[str, Any]:
    archive.check_format(FORMAT, VERSION)
    manifest = archive.manifest

    def read_names(key: str) -> tuple[str, ...]:
        return validate_stored_names(manifest[key], len(manifest[key])) or ()

    def read_array(name: str, *shape: int | None) -> Any:
        check_shape(name, array := archive.read_array(name), *shape)
        return array

    n_columns, quantizers = len(read_array("origin_0", None)), {}
    output_names = validate_stored_names(manifest["output_names"], n_columns)
    for index, channel in enumerate(read_names("channels")):
        slopes, cuts = read_array(f"slopes_{index}", None, n_columns), None
        if f"cuts_{index}" in manifest["arrays"]:
            cuts = read_array(f"cuts_{index}", len(slopes) - 1)
        origin, offsets = (
            read_array(f"origin_{index}", n_columns),
            read_array(f"offsets_{index}", len(slopes)),
        )
        quantizers[channel] = build_quantizer(
            Boundaries(origin, slopes, offsets, cuts), output_names
        )
    counts = {name: quantizer.n_bins for name, quantizer in quantizers.items()}
    processes, parameters = read_names("processes"), {}
    shape = len(processes), sum(counts.values())
    for field in _PARAMETER_FIELDS:
        names, tail = read_names(field), (2, *shape) if field == "variations" else shape[:1]
        values = read_array(field, len(names), *tail) if names else []
        parameters[field] = dict(zip(names, values, strict=True))
    templates = Templates(
        processes,
        read_array("yields", *shape),
        read_array("variances", *shape),
        mc_uncertainty=manifest["mc_uncertainty"] is True,
        channels=counts,
        **parameters,
    )
    interest, inflation = manifest["interest"], float(manifest["error_inflation"])
    if interest not in templates.parameter_names or not 0 < inflation < math.inf:
        raise ContractError("its 'interest' or 'error_inflation' is invalid")
    return {
        "interest": interest,
        "quantizers": quantizers,
        "templates": templates,
        "error_inflation": inflation,
    }
