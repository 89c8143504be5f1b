"""The `export` command."""

from pathlib import Path

from scorequant_jax._base.errors import ContractError
from scorequant_jax.analysis import AnalysisBinning, storage
from scorequant_jax.cli.output import check_outputs
from scorequant_jax.quantizers.archive import Archive, explain_load_errors
from scorequant_jax.quantizers.quantizer import Quantizer

_HEADER_SUFFIXES = ".h", ".hh", ".hpp", ".hxx", ".cuh"


def run_export(quantizer_path: Path, *, out: Path, function_name: str) -> str:
    """Write a saved quantizer or analysis binning as the C++ header `out`."""
    check_outputs({"--out": out}, [quantizer_path])
    if out.suffix.lower() not in _HEADER_SUFFIXES:
        raise ContractError(f"--out {out} must end in one of {', '.join(_HEADER_SUFFIXES)}")
    with explain_load_errors(f"the file {quantizer_path}"):
        is_binning = Archive(quantizer_path).manifest.get("format") == storage.FORMAT
    loaded = (AnalysisBinning if is_binning else Quantizer).load(quantizer_path)
    loaded.export_cpp(out, function_name=function_name)
    return f"Wrote the function {function_name} to {out}"
