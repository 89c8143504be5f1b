"""The trees and RNTuples of ROOT files, which uproot reads."""

import contextlib
import importlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scorequant_jax._base.errors import ContractError
from scorequant_jax.sources.files.errors import explain_read_errors
from scorequant_jax.sources.files.parts import Chunk, Part, get_chunk_rows

_TREE_CLASSES = "TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple"


def open_root(path: Path, tree_name: str | None = None) -> Part:
    """Read the metadata of the tree `tree_name`, which defaults to the file's only tree."""

    def read(columns: Sequence[str] | None) -> Iterator[Chunk]:
        with _open_tree(path, tree_name) as tree:
            # `tree.arrays` would evaluate the names as expressions.
            branches = {name: tree[name] for name in columns or types}
            for start, stop in itertools.pairwise(_find_chunk_edges(tree, list(branches))):
                rows = {"entry_start": start, "entry_stop": stop}
                arrays = {name: x.array(**rows, library="np") for name, x in branches.items()}
                arrays = {name: list(x) if x.ndim > 1 else x for name, x in arrays.items()}
                yield Chunk.from_frame(pd.DataFrame(arrays, copy=False), start)

    with _open_tree(path, tree_name) as tree:
        types, n_rows = tree.typenames(), tree.num_entries
    nested = {name for name, type_name in types.items() if not set("[<{").isdisjoint(type_name)}
    return Part(list(types), n_rows, read, nested_columns=nested)


def _find_chunk_edges(tree: Any, names: list[str]) -> list[int]:
    """Return edges between the first column's baskets, since each read decompresses whole ones."""
    starts = getattr(tree[names[0]], "entry_offsets", None)
    if starts is None:  # an RNTuple
        starts = [cluster.num_first_entry for cluster in tree.cluster_summaries]
    edges = np.union1d(starts, [0, tree.num_entries]).astype(np.int64)
    targets = np.arange(0, tree.num_entries, get_chunk_rows(len(names)))
    return np.union1d(edges[np.searchsorted(edges, targets)], tree.num_entries).tolist()


@contextlib.contextmanager
def _open_tree(path: Path, name: str | None) -> Iterator[Any]:
    try:
        uproot = importlib.import_module("uproot")
    except ImportError:
        raise ContractError('a ROOT file requires `pip install "scorequant-jax[root]"`') from None
    # uproot would interpret a string as a URL.
    with path.open("rb") as stream, explain_read_errors("ROOT"):
        file = uproot.open(stream, array_cache=None)
        trees = file.keys(cycle=False, filter_classname=_TREE_CLASSES)
        if not trees:
            raise ContractError("the ROOT file holds no tree")
        if name is None and len(trees) == 1:
            name = trees[0]
        if name is None or name.strip("/").partition(";")[0] not in trees:
            cause = "no tree is selected" if name is None else f"there is no tree {name!r}"
            raise ContractError(f"{cause}. The trees are {trees}. Write {path.name}:TREE")
        yield file[name]
