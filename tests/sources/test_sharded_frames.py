"""`shard_rows` keeps the column names of a DataFrame."""

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq


@pytest.fixture
def rule():
    rng = np.random.default_rng(0)
    arrays = (rng.normal(size=shape) for shape in (3, (6, 3), 6))
    return sq.Quantizer(*arrays, parameter_names=("a", "b", "c"))


@pytest.fixture
def columns(base):
    return {"c": base[:, 2], "unused": base[:, 0] ** 2, "a": base[:, 0], "b": base[:, 1]}


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pa.table, pa.record_batch])
def test_quantizer_matches_sharded_columns_by_name(rule, base, columns, make_frame):
    scores, _ = sq.shard_rows(make_frame(columns))
    expected = np.argmax(base @ rule.slopes.T + rule.intercepts, axis=1)
    labels = rule.predict_scores(scores)
    assert_array_equal(labels, expected)
    assert len(labels.sharding.device_set) == len(scores.sharding.device_set) == jax.device_count()
    assert_allclose(rule.evaluate_scores(scores).fisher_unbinned, base.T @ base, rtol=1e-12)


def test_names_survive_jit_on_explicit_mesh(rule, base, columns):
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",))):
        scores, _ = sq.shard_rows(pd.DataFrame(columns, dtype="f4"))
        labels = jax.jit(rule.predict_scores)(scores)
    assert_array_equal(labels, np.argmax(base @ rule.slopes.T + rule.intercepts, axis=1))


def test_sample_and_row_slice_keep_names(rule, columns):
    frame = pd.DataFrame(columns, dtype="f4")
    scores, _ = sq.shard_rows(frame)
    assert sq.ScoreSample(scores).parameter_names == tuple(columns)
    assert (len(scores), scores.shape) == (400, (400, 4))
    assert_array_equal(scores, frame)
    assert len(list(scores[:8])) == 8
    assert_array_equal(scores[:, 0], frame["c"])
    assert_array_equal(rule.predict_scores(scores[:8]), rule.predict_scores(frame[:8]))
    assert rule.predict_scores(scores[3]) == rule.predict_scores(frame.iloc[3])
    with pytest.raises(sq.ContractError, match="'b' is missing"):
        rule.predict_scores(sq.shard_rows(frame.drop(columns="b"))[0])
