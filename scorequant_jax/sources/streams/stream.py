"""`ScoreStream`, the out-of-core source."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

from scorequant_jax._base.columns import is_frame, validate_names
from scorequant_jax._base.errors import ArgumentError, ContractError, RefusalError
from scorequant_jax._base.progress import show_progress
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._base.typing import PathLike, TableLike, VectorLike
from scorequant_jax._kernels.threads import map_while_reading
from scorequant_jax.criteria.base import Criterion
from scorequant_jax.providers.base import ScoreProvider
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.sources.samples import ScoreSample, Source
from scorequant_jax.sources.streams.batches import get_weights, iter_batches
from scorequant_jax.sources.streams.report import build_stream_report
from scorequant_jax.sources.streams.reservoir import draw_coreset

type Chunks = Iterable[TableLike | ScoreSample]
"""Consecutive row ranges of one table. Use `ScoreSample`s to add weights or routing scores."""

# Limits on the size of the coreset.
_ROWS_PER_BIN = 2**15  # keeps the sampling error of each bin's mean small
_MIN_ROWS = 2**18  # a coreset of this size is cheap to fit for any n_bins
_MAX_ROWS = 2**21  # `draw_rows` accumulates sampling probabilities in 32 bits
_MAX_ENTRIES = 2**23  # rows times columns; bounds the memory for wide tables


class ScoreStream(Source):
    """A table of scores that is read in chunks, over several passes.

    A quantizer is fitted on a coreset (a weighted sample) of the stream. Its report is computed
    exactly, over all rows.

    Args:
        chunks: A list or other re-iterable of chunks, or a function that returns the chunks of a
            new pass. A chunk is a table, or a `ScoreSample`, which can also carry weights and
            routing scores. Chunks may differ in float width, and in the order of named columns.
        parameter_names: The column names of array chunks, or the columns to select from DataFrame
            chunks.
        provenance: Whether the scores of array and DataFrame chunks are exact or estimated.

    Raises:
        ContractError: If `chunks` is an iterator, a string, a tuple, or neither iterable nor
            callable.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> stream = sq.ScoreStream(np.split(scores, 4))
        >>> quantizer = sq.fit_quantizer(stream, n_bins=6).quantizer
        >>> round(float(stream.report(quantizer).geometric_mean_retention), 1)
        0.6
        >>> np.concatenate(list(stream.predict(quantizer))).shape
        (400,)
    """

    _batches: Callable[[], Iterator[ScoreSample]] = eqx.field(static=True)
    _check_row_order: Callable[[], None] | None = eqx.field(static=True, repr=False)
    _coreset: ScoreSample | None = eqx.field(repr=False)

    def __init__(
        self,
        chunks: Chunks | Callable[[], Chunks],
        *,
        parameter_names: Sequence[str] | None = None,
        provenance: ScoreProvenance | None = None,
    ):
        is_excluded = isinstance(chunks, Iterator | str | tuple)
        if is_excluded or not (isinstance(chunks, Iterable | Callable) or is_frame(chunks)):
            raise ArgumentError(
                "a stream is read several times, so chunks must be a list or a function that "
                f"returns an iterable; got {type(chunks).__name__}. For a file, use from_files."
            )
        metadata = {"parameter_names": parameter_names, "provenance": provenance}
        self._check_row_order, self._coreset = getattr(chunks, "check_row_order", None), None
        self._batches = lambda: iter_batches(chunks() if callable(chunks) else chunks, **metadata)

    @classmethod
    def from_npy(
        cls,
        path: PathLike,
        weights: PathLike | VectorLike | None = None,
        *,
        parameter_names: Sequence[str] | None = None,
        provenance: ScoreProvenance | None = None,
    ) -> ScoreStream:
        """Stream a memory-mapped `.npy` file.

        Args:
            path: A `.npy` file of `[N, d]` or `[N]` scores.
            weights: `[N]` row weights, or the path of a `.npy` file that contains them.
            parameter_names: The column names.
            provenance: Whether the scores are exact or estimated.

        Returns:
            A stream that opens and validates the files on each pass.

        Examples:
            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> np.save("scores.npy", np.random.default_rng(0).normal(size=(400, 3)))
            >>> sq.fit_quantizer(sq.ScoreStream.from_npy("scores.npy"), n_bins=6).n_bins
            6
        """
        from scorequant_jax.sources.streams.files import iter_npy_chunks  # slow to import

        metadata = {"parameter_names": parameter_names, "provenance": provenance}
        return cls(partial(iter_npy_chunks, path, weights, **metadata))

    @classmethod
    def from_files(
        cls,
        paths: PathLike | Iterable[PathLike],
        columns: Sequence[str],
        weights: str | None = None,
        *,
        provenance: ScoreProvenance | None = None,
    ) -> ScoreStream:
        """Stream selected columns of files in any format that the command line reads.

        Args:
            paths: A CSV, Parquet, Feather or NumPy file, a ROOT tree as `"file.root:Events"`, a
                directory of Parquet files, or a list of these. The parts may differ in column
                order and float width, or have no rows.
            columns: The names of the score columns.
            weights: The name of the weight column, if any.
            provenance: Whether the scores are exact or estimated.

        Returns:
            A stream that opens and validates the files on each pass. An empty row of a CSV file
            has weight 0.

        Raises:
            ContractError: If `columns` is a string or is empty.

        Examples:
            >>> import numpy as np
            >>> import pandas as pd
            >>> import scorequant_jax as sq
            >>> scores = np.random.default_rng(0).normal(size=(400, 3))
            >>> frame = pd.DataFrame(scores, columns=["a", "b", "c"])
            >>> frame[:100].to_csv("first.csv.gz")
            >>> frame[100:].to_feather("second.feather")
            >>> stream = sq.ScoreStream.from_files(["first.csv.gz", "second.feather"], list(frame))
            >>> int(sq.fit_quantizer(stream, n_bins=6).train_report.bin_counts.sum())
            400
        """
        return cls._from_table(paths, None, columns, weights, provenance)

    @classmethod
    def from_parquet(
        cls,
        path: PathLike | Iterable[PathLike],
        columns: Sequence[str],
        weights: str | None = None,
        *,
        provenance: ScoreProvenance | None = None,
    ) -> ScoreStream:
        """Stream Parquet files as `from_files` does, whatever their extension.

        Args:
            path: A Parquet file, a directory of them, or a list of these.
            columns: The names of the score columns.
            weights: The name of the weight column, if any.
            provenance: Whether the scores are exact or estimated.

        Returns:
            A stream that opens and validates the files on each pass.

        Raises:
            ContractError: If `columns` is a string or is empty.

        Examples:
            >>> import numpy as np
            >>> import pandas as pd
            >>> import scorequant_jax as sq
            >>> scores = np.random.default_rng(0).normal(size=(400, 3))
            >>> pd.DataFrame(scores, columns=["a", "b", "c"]).to_parquet("scores.parquet")
            >>> stream = sq.ScoreStream.from_parquet("scores.parquet", ["a", "b", "c"])
            >>> sq.fit_quantizer(stream, n_bins=6).quantizer.parameter_names
            ('a', 'b', 'c')
        """
        from scorequant_jax.sources.files.arrow import open_parquet  # slow to import

        return cls._from_table(path, open_parquet, columns, weights, provenance)

    @classmethod
    def _from_table(
        cls, paths: Any, reader: Any, columns: Sequence[str], weights: str | None, provenance: Any
    ) -> ScoreStream:
        from scorequant_jax.sources.streams.files import TableChunks  # slow to import

        if isinstance(columns, str) or not len(columns):
            raise ContractError(f"columns must be a nonempty list of names; got {columns!r}.")
        return cls(TableChunks(paths, reader, validate_names(columns), weights, provenance))

    def report(self, rule: Quantizer, sample: ScoreSample | None = None) -> InformationReport:
        """Measure the information that a quantizer retains, over all rows of the stream.

        Args:
            rule: The quantizer to evaluate.
            sample: A coreset of this stream, which defines the whitening transform. Passing one
                reduces the number of passes from three to two.

        Returns:
            The information report.

        Raises:
            ContractError: If a chunk is invalid, the row count changes between passes, or the
                call is traced.
        """
        return self._evaluate(rule, sample or self._draw_sample(1))

    def predict(self, rule: Quantizer) -> Iterator[Int[np.ndarray, " n"]]:
        """Assign every row to a bin, in one pass.

        Args:
            rule: The quantizer to apply.

        Yields:
            The bin indices of consecutive batches of rows. Batch sizes are independent of chunk
            sizes. A non-finite row of weight 0 gets -1.

        Raises:
            ContractError: If a chunk is invalid, a row of nonzero weight is not finite, the
                order of a directory's files is ambiguous, or the call is traced.
        """

        def predict_batch(batch: ScoreSample) -> tuple[Any, ...]:
            rows = batch._get_routing_rows(rule)
            return rows, get_weights(batch) != 0, rule._predict_labels(rows)

        if self._check_row_order is not None:
            self._check_row_order()
        offset = 0
        for rows, is_weighted, labels in map_while_reading(
            predict_batch, self._iter_pass("predicting")
        ):
            if ((labels < 0) & is_weighted).any():
                rule._raise_unlabeled_error(rows, is_weighted, rule.parameter_names, offset)
            offset += len(labels)
            yield labels

    def _evaluate(
        self, quantizer: Quantizer, sample: ScoreSample, training: InformationReport | None = None
    ) -> InformationReport:
        iter_batches = partial(self._iter_pass, "reporting")
        return build_stream_report(iter_batches, sample, quantizer, training)

    def _draw_sample(self, n_bins: int, provider: ScoreProvider | None = None) -> ScoreSample:
        """Draw, in one pass, a coreset that is large enough to fit `n_bins` bins."""
        if self._coreset is not None:
            return self._coreset
        size = min(max(_ROWS_PER_BIN * n_bins, _MIN_ROWS), _MAX_ROWS)
        batches = self._iter_pass("sampling")
        coreset = draw_coreset(batches, lambda n_columns: min(size, _MAX_ENTRIES // n_columns))
        return coreset._to_sample(provider)

    def _reuse_coreset(self, coreset: ScoreSample) -> ScoreStream:
        """Return a copy whose `_draw_sample` is `coreset`, which saves a pass."""
        return eqx.tree_at(lambda x: x._coreset, self, coreset, is_leaf=lambda x: x is None)

    def _check_options(self, criterion: Criterion, constraints: Any = None) -> None:
        """Raise `RefusalError` for options that a fit on a coreset cannot honor."""
        if constraints is not None or criterion.mc_uncertainty:
            raise RefusalError(
                "constraints and mc_uncertainty are not supported for a ScoreStream: they would "
                "apply to its coreset instead of all rows. Pass the rows as a ScoreSample."
            )

    def _to_sample(self, provider: ScoreProvider | None) -> ScoreSample:
        """Return a coreset of the maximum size, for callers that cannot stream."""
        return self._draw_sample(_MAX_ROWS, provider)

    def _iter_pass(self, description: str) -> Iterator[ScoreSample]:
        """Yield the batches of one pass, with a progress display labeled `description`."""
        if is_traced():
            raise ContractError("a ScoreStream cannot be traced. Use it outside jit, vmap or grad.")
        with show_progress(description, "rows") as advance:
            for batch in self._batches():
                yield batch
                advance(len(batch.scores), "")
