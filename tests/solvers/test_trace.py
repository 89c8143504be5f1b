"""The summary and the table of a solver's trace."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import scorequant_jax as sq
from scorequant_jax.solvers.trace import Trace

SOFT_TRACE = Trace(np.arange(4.0), 0.5 ** np.arange(4), np.array([2, 4]), np.array([1.5, 3.5]))


def test_soft_trace_prints_summary_and_aligns_hard_objective():
    assert str(SOFT_TRACE).splitlines() == [
        "A trace of 4 steps",
        "",
        "objective       0 to 3",
        "temperature     1 to 0.125",
        "hard objective  1.5 to 3.5",
    ]
    assert "<td>1 to 0.125</td>" in SOFT_TRACE._repr_html_()
    frame = SOFT_TRACE.to_frame().reset_index()
    assert list(frame) == ["step", "objective", "temperature", "hard_objective"]
    assert_array_equal(frame.hard_objective, [np.nan, 1.5, np.nan, 3.5])


def test_hard_trace_omits_padding():
    trace = Trace(np.array([1.0, 2.0, np.nan]))
    assert trace.to_frame().to_dict() == {"objective": {1: 1.0, 2: 2.0}}
    assert str(trace).startswith("A trace of 2 steps")


def test_batched_trace_prints_arrays_and_has_no_frame():
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), SOFT_TRACE)
    assert repr(batch).startswith("Trace(objective=array([[0.")
    with pytest.raises(sq.ContractError, match="not on a batch"):
        batch.to_frame()
