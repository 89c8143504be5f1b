"""The `rebin` command."""

import json
from pathlib import Path
from typing import Any

from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.files import write_atomically
from scorequant_jax.analysis.rebinning import rebin_workspace
from scorequant_jax.cli.output import check_outputs, format_json
from scorequant_jax.sources.files.errors import prefix_errors

_MAX_BYTES = 512 * 2**20  # parsed JSON takes about ten times the file's size


def run_rebin(workspace: Path, out: Path, as_json: bool, **options: Any) -> str:
    """Merge the bins of the file `workspace`, write the result to `out`, and return a summary."""
    check_outputs({"--out": out}, [workspace])
    if out.suffix.lower() != ".json":
        raise ContractError(f"--out {out} must end in .json")
    with prefix_errors(workspace):
        if workspace.stat().st_size > _MAX_BYTES or not workspace.is_file():
            raise ContractError(f"it must be a regular file of at most {_MAX_BYTES >> 20} MiB")
        try:
            content = json.loads(workspace.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ContractError(f"it is not valid JSON: {error}") from None
        result = rebin_workspace(content, **options)
    with write_atomically(out) as temporary_path:
        temporary_path.write_text(json.dumps(result.workspace, indent=2) + "\n", encoding="utf-8")
    summary = {name: value for name, value in vars(result).items() if name != "workspace"}
    return format_json(summary) if as_json else str(result)
