"""The `search` command."""

import importlib
from pathlib import Path
from typing import Any

from scorequant_jax._base.errors import ContractError
from scorequant_jax.cli.output import (
    check_label_path,
    check_outputs,
    expand_labels,
    format_json,
    save_figure,
    write_labels,
)
from scorequant_jax.cli.readers.embeddings import read_embeddings
from scorequant_jax.selection import search_clusterings
from scorequant_jax.sources.files.tables import TableFiles


def run_search(
    tables: list[Path],
    *,
    labels: str | None,
    columns: list[str] | None,
    reducer: list[str] | None,
    out: Path | None,
    save: Path | None,
    plot: Path | None,
    checkpoint: Path | None,
    as_json: bool,
    **search_options: Any,
) -> str:
    """Search the clusterings of `tables`, write the output files, and return the leaderboard."""
    outputs = {"--out": out, "--save": save, "--plot": plot, "--checkpoint": checkpoint}
    paths = TableFiles(tables).paths
    check_outputs(outputs, paths + ([Path(labels)] if labels else []))
    check_label_path(out)
    if reducer is not None:
        if not search_options["dimensions"]:
            raise ContractError("--reducer requires --dimensions, as in --dimensions 5,10")
        search_options["reducer"] = {name: _get_reducer(name) for name in map(str.lower, reducer)}
    candidates, classes, row_mask = read_embeddings(tables, columns, labels)
    result = search_clusterings(candidates, labels=classes, checkpoint=checkpoint, **search_options)
    if out is not None:
        write_labels(out, expand_labels(result.labels, row_mask))
    if save is not None:
        result.save(save)
    if plot is not None:
        with save_figure(plot, 11, 4.5) as figure:
            result.plot_curves(ax=figure.add_subplot(121))
            result.plot_heatmap(ax=figure.add_subplot(122))
    if as_json:
        leaderboard = result.leaderboard.to_dict("records")
        return format_json({"best": result.best, "leaderboard": leaderboard})
    return repr(result)


def _get_reducer(name: str) -> Any:
    """Return the reducer that `--reducer` calls `name`. None is the search's default, PCA."""
    if name == "pca":
        return None
    if name != "umap":
        raise ContractError(f"--reducer must be pca, umap or both; got {name!r}")
    try:
        umap = importlib.import_module("umap")
    except ImportError as error:
        raise ContractError(
            f'--reducer umap requires `pip install "scorequant-jax[umap]"` ({error})'
        ) from None
    # UMAP's settings for clustering. A seeded fit uses one thread, and warns unless n_jobs is 1.
    return umap.UMAP(n_neighbors=30, min_dist=0.0, n_jobs=1, compatibility_layout=True)
