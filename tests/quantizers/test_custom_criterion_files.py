"""A loaded quantizer does not report a built-in objective instead of a custom one."""

import json
import zipfile

import numpy as np
import oracle
import pytest

import scorequant_jax as sq


class FirstParameter(sq.Criterion):
    def value(self, binned, full):
        return binned[0, 0]


class DOptimality(sq.DOptimality):
    def measure(self, information):
        return 2 * super().measure(information)


class DoubledProfile(sq.ProfiledDOptimality):
    def measure(self, information):
        return 2 * super().measure(information)


def save_and_load(criterion, path):
    rng = np.random.default_rng(0)
    rule = sq.Quantizer(np.zeros(3), rng.normal(size=(6, 3)), np.zeros(6), criterion=criterion)
    return sq.Quantizer.load(sq.Quantizer.load(rule.save(path)).save(path))


@pytest.mark.parametrize("criterion", [FirstParameter(), DOptimality(), DoubledProfile(0)])
def test_loaded_custom_criterion_has_no_objective(base, criterion, tmp_path):
    loaded = save_and_load(criterion, tmp_path / "rule.sqz")
    report, expected = (
        loaded.evaluate_scores(base),
        oracle.retention(base, loaded.predict_scores(base)),
    )
    assert np.isnan([report.objective, (report.profiled or report).objective]).all()
    assert report.geometric_mean_retention == pytest.approx(expected)
    assert type(criterion).__name__ in str(loaded)
    with zipfile.ZipFile(tmp_path / "rule.sqz") as archive:
        assert json.loads(archive.read("manifest.json"))["format_version"] == 1


def test_loaded_builtin_criterion_has_its_objective(base, tmp_path):
    loaded = save_and_load(sq.DOptimality(), tmp_path / "rule.sqz")
    expected = np.linalg.slogdet(oracle.binned(base, loaded.predict_scores(base)))[1]
    assert loaded.evaluate_scores(base).objective == pytest.approx(expected)
