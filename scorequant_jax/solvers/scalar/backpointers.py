"""Backtracking for the scalar dynamic program, in memory that does not grow with `n_bins`.

A sweep adds the bins between two known cuts and records the optimal start for each end. With more
bins than records, one record spans several bins. Backtracking then fixes only the cuts between
spans, which leaves narrow windows for a further sweep over each span.

Records are bit-packed. Plain int32 records take 16 times the memory, so large tables would need
further sweeps, which made a fit of 10⁷ rows in 8 bins 17% slower.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from scorequant_jax._kernels.blocks import cumsum, find_first_index, fori_loop, put, take

# Memory budget of the records. The size of one float64 column applies instead if it is larger.
_MAX_BYTES = 2**25


class PackedBackpointers(NamedTuple):
    """The optimal start for each end position.

    Attributes:
        packed: One record per span, for the ends in its last window. Starts are nondecreasing, so
            entry `i` is stored by setting bit `start + i`.
        latest: Unpacked starts of the current span by position, or None if each bin has a record.
    """

    packed: UInt32[Array, "records words"]
    latest: Int[Array, " positions"] | None


class Backpointers(NamedTuple):
    """The bounds on each cut, and the progress of the sweep from cut `first` to cut `last`.

    Attributes:
        windows: See `compute_cut_windows`. Where `known[i]`, cut `i` equals `windows[i, 1]`.
        bin_index: The next bin to add.
    """

    windows: Int[Array, "k+1 2"]
    known: Bool[Array, " k+1"]
    records: PackedBackpointers
    first: Int[Array, ""]
    last: Int[Array, ""]
    bin_index: Int[Array, ""]

    @classmethod
    def from_windows(
        cls, windows: Array, n_bins: Int[Array, ""], n_positions: int, skip: Bool[Array, ""]
    ) -> Backpointers:
        """Prepare the first sweep, over all bins. If `skip` is true, mark every cut as known."""
        max_bins, n_words, zero = len(windows) - 1, n_positions // 16 + 1, jnp.int32(0)
        capacity = max(_MAX_BYTES // (4 * n_words), 32)
        # `latest` takes the memory of 16 records.
        latest = None if max_bins <= capacity else jnp.zeros(n_positions, jnp.int32)
        packed = jnp.zeros((max_bins if latest is None else capacity - 16, n_words), jnp.uint32)
        cuts = lax.iota(jnp.int32, len(windows))
        known = skip | (cuts == 0) | (cuts >= n_bins)
        records = PackedBackpointers(packed, latest)
        return cls(windows, known, records, zero, n_bins, zero)

    @property
    def _span(self) -> Int[Array, ""]:
        return lax.div(self.last - self.first - 1, np.int32(len(self.records.packed))) + 1

    @property
    def _record_index(self) -> Int[Array, ""]:
        return lax.div(self.bin_index - self.first, self._span)

    def clear_record(self) -> PackedBackpointers:
        """Return the records with the one for `bin_index` set to zero."""
        packed, latest = self.records
        packed = put(packed, (self._record_index,), jnp.zeros_like(packed[0]))
        return PackedBackpointers(packed, latest)

    def store_starts(
        self, records: PackedBackpointers, end: Int[Array, ""], starts: Int[Array, " tile"]
    ) -> PackedBackpointers:
        """Record `starts[i]` as the optimal start of `bin_index` for `end + i`, for `i >= 1`."""
        packed, latest = records
        if latest is not None:
            begins_span = lax.rem(self.bin_index - self.first, self._span) == 0
            starts = jnp.where(begins_span, starts, take(latest, starts))
            latest = lax.dynamic_update_slice(latest, starts, (end,))
        offset = end - take(self.windows, (self.bin_index + 1, 0))
        bits = (starts[1:] + offset + lax.iota(jnp.int32, len(starts) - 1)).astype(jnp.uint32)
        words = packed.at[self._record_index, (bits >> 5).astype(jnp.int32)]
        return PackedBackpointers(words.add(np.uint32(1) << (bits & 31), mode="drop"), latest)

    def advance_bin(self, records: PackedBackpointers) -> Backpointers:
        """Increment `bin_index`. After the last bin, backtrack and start the next sweep."""
        ended, span = self.bin_index + 1 == self.last, self._span
        n_records = self._record_index + 1

        def backtrack(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (windows, known), record = carry, n_records - 1 - iteration
            cut = self.first + record * span
            next_cut = jnp.minimum(cut + span, self.last)
            end = take(windows, (next_cut, 1))
            offset = end - take(self.windows, (next_cut, 0)) - 1
            start = jnp.clip(_unpack_start(take(records.packed, record), offset), 0, end)
            window = jnp.stack([start - 1, start])
            return put(windows, (cut,), window), put(known, (cut,), jnp.bool_(True))

        n_cuts = jnp.where(ended, n_records - 1, 0)
        windows, known = fori_loop(n_cuts, backtrack, (self.windows, self.known))
        if records.latest is None:
            return Backpointers(windows, known, records, self.first, self.last, self.bin_index + 1)
        # Cuts are sorted: a lower bound holds for later cuts, an upper bound for earlier ones.
        bounds = jnp.stack([lax.cummax(windows[:, 0]), lax.cummin(windows[:, 1], reverse=True)], 1)
        first = jnp.minimum(find_first_index(~known), len(known) - 1) - 1
        last = find_first_index(known & (lax.iota(jnp.int32, len(known)) > first))
        next_bin = jnp.where(ended, first, self.bin_index + 1)
        windows = jnp.where(ended, bounds, windows)
        return Backpointers(windows, known, records, first, last, next_bin)


def _unpack_start(packed: UInt32[Array, " words"], index: Int[Array, ""]) -> Int[Array, ""]:
    """Return entry `index` of the record `packed`."""
    counts = lax.population_count(packed).astype(jnp.int32)
    totals = jnp.cumsum(counts)
    word = jnp.minimum(find_first_index(totals > index), len(packed) - 1)
    bits = ((packed[word] >> lax.iota(jnp.uint32, 32)) & 1).astype(jnp.int32)
    return 32 * word + find_first_index(cumsum(bits) + totals[word] - counts[word] > index) - index
