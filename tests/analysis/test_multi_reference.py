"""`MultiReferenceSample` against retentions that NumPy computes."""

import jax
import numpy as np
import pytest

import scorequant_jax as sq
from scorequant_jax.solvers.joint.references import Options, Reference, maximize_lowest_retention

CONFIG = sq.SoftVoronoiConfig(max_iter=60, initializer_restarts=2)


def simulate(seed, n_events=50_000):
    """The weight of an event is `1 + a c + b c²`."""
    rng = np.random.default_rng(seed)
    energy, angle = 0.2 + rng.exponential(0.5, n_events), rng.uniform(0, np.pi, n_events)
    a, b = 0.6 * energy * np.cos(2 * angle), 0.25 * energy**4 + 0.1 * energy**2
    weights = {c: 1 + a * c + b * c**2 for c in (0, 0.3, -0.3, 1, -1, 2, -2)}
    references = [sq.ScoreSample((a + 2 * b * c) / w, w) for c, w in weights.items()]
    return sq.MultiReferenceSample(references, routing_scores=np.c_[a, b])


def compute_retentions(source, labels):
    pairs = [(x.scores[:, 0], x.weights) for x in source.references]
    return [
        (np.bincount(labels, w * s) ** 2 / np.bincount(labels, w)).sum() / (w @ s**2)
        for s, w in pairs
    ]


def test_bins_hold_over_the_range(tmp_path):
    source, held_out = simulate(20), simulate(21)
    result = sq.fit_quantizer(source, n_bins=10, validation=held_out, config=CONFIG)
    np.testing.assert_allclose(result.retentions, compute_retentions(source, result.labels))
    assert result.train_report.geometric_mean_retention == result.retentions.min()
    quantizer = sq.Quantizer.load(result.quantizer.save(tmp_path / "rule.sqz"))
    lowest = min(compute_retentions(held_out, quantizer.predict_scores(held_out.routing_scores)))
    assert lowest >= 0.88
    assert result.validation_report.geometric_mean_retention == pytest.approx(lowest)
    assert result.estimate_retention() == pytest.approx(lowest, abs=0.02)
    assert "validation retention" in str(result)
    assert len(result.to_frame()) == result.to_dict()["n_bins"] == 10


def test_constraints_hold_at_every_reference():
    source = simulate(22)
    result = sq.fit_quantizer(
        source, n_bins=10, config=CONFIG, constraints=sq.BinConstraints(min_weight=1500)
    )
    assert min(np.bincount(result.labels, x.weights).min() for x in source.references) >= 1500
    with pytest.raises(sq.RefusalError, match="min_weight=6000"):
        sq.fit_quantizer(
            simulate(0, 500),
            n_bins=3,
            config=CONFIG,
            constraints=sq.BinConstraints(min_weight=6000),
        )


@pytest.mark.parametrize("is_interest", [[True, True, True], [False, True, False]])
def test_measure_and_gradient_equal_numpy(base, is_interest):
    rng, is_interest = np.random.default_rng(0), np.array(is_interest)
    weights, indicators, prior = (
        rng.uniform(0.5, 2, 400),
        np.eye(8)[(base > 0) @ [1, 2, 4]].T,
        np.diag([9.0, 0, 4]),
    )
    reference = Reference.from_scores(base, weights, prior, is_interest)
    sums, moments = indicators @ reference.terms, indicators * weights @ base
    binned, full = (
        moments.T / (indicators @ weights) @ moments + prior,
        base.T * weights @ base + prior,
    )
    volumes = [np.linalg.det(np.linalg.inv(x)[is_interest][:, is_interest]) for x in (full, binned)]
    expected = (volumes[0] / volumes[1]) ** (1 / is_interest.sum())
    assert np.exp(reference.measure(sums, False)[0]) == pytest.approx(
        expected, rel=1e-6 if is_interest.all() else 0.03
    )
    step = 1e-5 * rng.normal(size=sums.shape)
    difference = reference.measure(sums + step, True)[0] - reference.measure(sums - step, True)[0]
    assert (reference.measure(sums, True)[1] * step).sum() == pytest.approx(
        difference / 2, rel=1e-5
    )


def test_profiled_bins_hold_on_new_events():
    (rows, new_rows), is_interest = (
        np.random.default_rng(1).normal(size=(2, 3000, 3)),
        np.arange(3) == 0,
    )
    mixing, prior = np.array([[1, 0.5, 0], [0, 1, 0.3], [0.2, 0, 1]]), np.zeros((3, 3))
    references = [
        Reference.from_scores(rows @ mixing - c, np.exp(c * rows[:, 0]), prior, is_interest)
        for c in (0, 0.3)
    ]
    options = Options(6, sq.BinConstraints(), False, 2, 150, [0])
    origin, slopes, offsets, _ = maximize_lowest_retention(references, rows, options).boundaries
    indicators = np.eye(6)[((new_rows - origin) @ slopes.T + offsets).argmax(1)].T
    moments = indicators @ (scores := new_rows @ mixing)
    binned, full = moments.T / indicators.sum(1) @ moments, scores.T @ scores
    assert np.linalg.inv(full)[0, 0] / np.linalg.inv(binned)[0, 0] > 0.8


def test_invalid_input_is_named(base):
    with pytest.raises(sq.ContractError, match=r"references\[1\] must have the shape"):
        sq.MultiReferenceSample([sq.ScoreSample(base), sq.ScoreSample(base[1:])])
    source = sq.MultiReferenceSample(
        [sq.ScoreSample(base), sq.ScoreSample(np.where(base > 3, np.nan, base))]
    )
    with pytest.raises(
        sq.ContractError, match=r"references\[1\] is invalid: the score or weight of row"
    ):
        sq.fit_quantizer(source, n_bins=6)
    with pytest.raises(sq.ContractError, match="implements only"):
        sq.fit_quantizer(source, n_bins=6, criterion=sq.AOptimality())
    with pytest.raises(sq.RefusalError, match="does not support checkpoint"):
        sq.fit_quantizer(source, n_bins=6, checkpoint="fit.ckpt")
    with pytest.raises(sq.RefusalError, match="inside jit"):
        jax.jit(lambda: sq.fit_quantizer(source, n_bins=6).labels)()
