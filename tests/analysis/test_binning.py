"""`optimize_binning` against NumPy, pyhf and independent simulations."""

import io
import itertools
import runpy
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyhf
import pytest
import uproot
from hypothesis import given, settings, strategies as st
from matplotlib.figure import Figure

import scorequant_jax as sq
from scorequant_jax.analysis import AlternativeSample, FixedBins, ShiftedEvents, optimize_binning
from scorequant_jax.analysis.denoising import Denoiser
from scorequant_jax.analysis.events import Events
from scorequant_jax.analysis.terms import Terms

N_BINS = {"cr": FixedBins([-0.5, 0.5], column="y"), "sr": 4, "vr": 4}
MEANS = {"signal": [1.5, 0.0], "top": [0.0, 0.7], "w$_{": [-0.3, -0.7]}


def simulate(seed, n_events=4000):
    """Three processes in three channels, with every kind of systematic effect."""
    rng = np.random.default_rng(seed)
    processes = np.repeat(list(MEANS), n_events)
    x = np.repeat(list(MEANS.values()), n_events, 0) + rng.normal(size=(3 * n_events, 2))
    is_signal, is_top = processes == "signal", processes == "top"
    weights = (
        np.where(is_signal, 60, 900 * rng.choice([1.25, -1.25], len(x), p=[0.9, 0.1])) / n_events
    )
    selector = rng.random(len(x)) - is_signal

    def frame(values):
        return pd.DataFrame(values, columns=["x", "y"])

    def select(values):
        return np.select([values < 0.5, values < 0.75], ["sr", "cr"], "vr")

    tilt = 0.05 * np.tanh(x[:, 1]) * is_top
    simulation = sq.Simulation(
        processes,
        weights * (x[:, 1] < 2),
        channels=select(selector),
        factors={"mu": "signal", "top_norm": "top"},
        rates={"theory": {"w$_{": (0.15, -0.1), "top": 0.02}},
        variations={
            "theory": (
                weights * (x[:, 1] < 2.05) * (1 + tilt),
                weights * (x[:, 1] < 2) * (1 - tilt),
            )
        },
    )
    shifted = [
        ShiftedEvents(
            frame(x + step)[["y", "x"]], weights * (x[:, 1] + step < 2), select(selector + step / 9)
        )
        for step in (0.05, -0.05)
    ]
    other = MEANS["top"] + 1.05 * rng.normal(size=(n_events, 2))
    alternative = AlternativeSample(
        "top", frame(other), 900 / n_events * (other[:, 1] < 2), select(rng.random(n_events))
    )
    options = {"shifts": {"scale": tuple(shifted)}, "alternatives": {"generator": alternative}}
    return SimpleNamespace(
        simulation=simulation,
        outputs=frame(x),
        channels=select(selector),
        processes=processes,
        options=options,
    )


def fit(events, **options):
    options = {"interest": "mu", "n_bins": N_BINS} | events.options | options
    return optimize_binning(events.simulation, events.outputs, **options)


def fill(binning, outputs, channels, weights):
    offsets = pd.Series(channels).map({"cr": 0, "sr": 3, "vr": 7}).to_numpy()
    return np.bincount(offsets + binning.predict_bins(outputs, channels), weights, 11)


def fit_with_minuit(*arguments, **options):
    pyhf.set_backend("numpy", "minuit")
    try:
        return pyhf.infer.mle.fit(*arguments, return_uncertainties=True, **options)
    finally:
        pyhf.set_backend("numpy", "scipy")


@pytest.fixture(scope="module")
def events():
    return simulate(0)


@pytest.fixture(scope="module")
def binning(events):
    return fit(events)


def test_templates_equal_numpy_histograms(events, binning):
    templates, weights = binning.templates, events.simulation.weights
    assert templates.channels == {"cr": 3, "sr": 4, "vr": 4}
    for index, process in enumerate(templates.processes):
        mask = events.processes == process
        nominal = fill(binning, events.outputs, events.channels, weights * mask)
        np.testing.assert_allclose(templates.yields[index], nominal)
        for shifted, actual in zip(
            events.options["shifts"]["scale"], templates.variations["scale"], strict=True
        ):
            expected = fill(binning, shifted.outputs, shifted.channels, shifted.weights * mask)
            np.testing.assert_allclose(actual[index], expected, atol=1e-9)
        other = events.options["alternatives"]["generator"]
        expected = (
            fill(binning, other.outputs, other.channels, other.weights)
            if process == "top"
            else nominal
        )
        actual = np.array(templates.variations["generator"])[:, index]
        np.testing.assert_allclose(actual, [expected, 2 * nominal - expected], atol=1e-9)


def test_bins_are_ordered_populated_and_given_by_the_quantizers(events, binning):
    labels = binning.predict_bins(events.outputs[["y", "x"]], events.channels)
    assert labels.dtype == np.int32
    for name, quantizer in binning.quantizers.items():
        rows = events.channels == name
        np.testing.assert_array_equal(quantizer.predict_scores(events.outputs[rows]), labels[rows])
        own = binning.templates.select_channel(name)
        assert (own.yields[1:].sum(0) ** 2 / own.variances[1:].sum(0) >= 25).all()
        assert (np.diff(own.yields[0] / own.yields[1:].sum(0)) >= 0).all()
    is_fixed = events.channels == "cr"
    np.testing.assert_array_equal(
        labels[is_fixed], np.searchsorted([-0.5, 0.5], events.outputs.y[is_fixed])
    )


def test_sensitivity_agrees_with_pyhf(binning):
    workspace = binning.templates.to_pyhf("mu")
    model = workspace.model()
    data, index = workspace.data(model), model.config.poi_index
    assert workspace.channel_nbins == binning.templates.channels
    p_value = pyhf.infer.hypotest(0, data, model, test_stat="q0")
    assert pyhf.tensorlib.normal_cdf(-binning.expected_significance) == pytest.approx(
        p_value, rel=0.01
    )
    background = model.expected_data(
        np.where(np.arange(model.config.npars) == index, 0, model.config.suggested_init())
    )
    assert pyhf.infer.hypotest(binning.expected_limit, background, model) == pytest.approx(
        0.05, rel=0.01
    )
    error = fit_with_minuit(data, model)[index, 1]
    assert binning.template_error == pytest.approx(error, rel=0.01)
    inits, steps = np.array(model.config.suggested_init()), 1e-3 * np.eye(model.config.npars)
    corners = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        -sum(a * b * model.logpdf(inits + a * x + b * y, data)[0] for a, b in corners) / 4e-6
        for x, y in itertools.product(steps, repeat=2)
    ]
    covariance = np.linalg.inv(np.reshape(hessian, steps.shape))
    assert binning.template_error == pytest.approx(covariance[index, index] ** 0.5, rel=1e-4)
    impacts = binning.rank_impacts()
    assert impacts.impact.abs().is_monotonic_decreasing
    assert set(impacts.index) == {"top_norm", "theory", "scale", "generator"}
    for name, (impact, error) in impacts.iterrows():
        other = model.config.par_slice(name).start
        assert error == pytest.approx(covariance[other, other] ** 0.5, rel=1e-3)
        assert impact == pytest.approx(covariance[index, other] / error, abs=1e-4)


def test_standard_error_predicts_independent_simulations(binning):
    """One simulation of this size has a scatter of 5%, so the ratio is averaged over three fits."""
    samples, ratios = [simulate(seed) for seed in range(3, 11)], []
    for fitted in binning, fit(simulate(1)), fit(simulate(2)):
        errors = [
            fitted.evaluate(x.simulation, x.outputs, **x.options).standard_error for x in samples
        ]
        ratios.append(fitted.standard_error / np.mean(errors))
    assert np.mean(ratios) == pytest.approx(1, abs=0.04)


def test_constraints_hold_on_the_events(events):
    minima = {("top", "w$_{"): 60, "top": 15}
    constraints = sq.BinConstraints(
        min_effective_counts=minima, min_yields={"w$_{": 8}, min_weight=30
    )
    bins = N_BINS | {"vr": 1}
    own = fit(events, constraints=constraints, n_bins=bins).templates.select_channel("sr")
    assert (own.yields[1:].sum(0) ** 2 / own.variances[1:].sum(0) >= 60).all()
    assert (own.yields[1] ** 2 / own.variances[1] >= 15).all()
    assert (own.yields[2] >= 8).all()
    assert (own.yields.sum(0) >= 30).all()


def test_file_round_trip_keeps_bins_and_workspace(events, binning, tmp_path):
    loaded = sq.analysis.AnalysisBinning.load(path := binning.save(tmp_path / "binning.sqz"))
    assert str(loaded) == str(binning)
    assert loaded.templates.to_dict("mu") == binning.templates.to_dict("mu")
    labels = [x.predict_bins(events.outputs, events.channels) for x in (loaded, binning)]
    np.testing.assert_array_equal(*labels)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name, content in members.items():
        with zipfile.ZipFile(tmp_path / "corrupt.sqz", "w") as archive:
            for other in members:
                archive.writestr(other, content[:-9] if other == name else members[other])
        with pytest.raises(sq.ContractError, match=r"corrupt\.sqz cannot be loaded"):
            sq.analysis.AnalysisBinning.load(tmp_path / "corrupt.sqz")


def test_root_file_holds_the_templates(binning, tmp_path):
    own, observed = (
        binning.templates.select_channel("sr"),
        {"cr": [1, 2, 3], "sr": [4] * 4, "vr": [5] * 4},
    )
    with uproot.open(
        binning.templates.to_root(tmp_path / "shapes.root", observed=observed)
    ) as file:
        np.testing.assert_array_equal(file["sr/top"].values(), own.yields[1])
        np.testing.assert_allclose(file["sr/top"].variances(), own.variances[1])
        np.testing.assert_array_equal(
            file["sr/top_scaleDown"].values(), own.variations["scale"][1][1]
        )
        np.testing.assert_allclose(
            file["sr/w$_{_theoryUp"].values(), 1.15 * own.variations["theory"][0][2]
        )
        assert file["cr/data_obs"].values().tolist() == [1, 2, 3]
        assert "sr/signal_generatorUp" not in file
    assert binning.templates.to_pyhf("mu", observed=observed).observations == observed
    assert binning.templates.to_frame().loc[("sr", "top", 2), "yield"] == own.yields[1, 2]
    templates = sq.Simulation(["a/b"], [1.0], factors={"mu": "a/b"}).templates([0])
    with pytest.raises(sq.ContractError, match="'a/b' cannot be a name in a ROOT file"):
        templates.to_root(tmp_path / "other.root")


def test_plots_have_a_panel_per_channel(events, binning):
    figures = [binning.plot_templates(figure=Figure())]
    figures += [
        binning.plot_boundaries(events.outputs, events.channels, columns=x, figure=Figure())
        for x in (None, "y")
    ]
    for figure in figures:
        figure.savefig(io.BytesIO(), format="svg")
        assert [ax.get_title() for ax in figure.axes[:3]] == ["cr", "sr", "vr"]
    assert "w$_{" in [text.get_text() for text in figures[0].axes[2].get_legend().get_texts()]


def test_gradient_of_the_objective_equals_finite_differences(events):
    terms = Terms(
        Events(events.simulation, events.outputs, **events.options), "mu", sq.BinConstraints(), True
    )
    sums, step = np.random.default_rng(0).uniform(1, 9, (2, 11, terms.n_columns))
    difference = terms.measure(sums + 1e-6 * step)[0] - terms.measure(sums - 1e-6 * step)[0]
    assert (terms.measure(sums)[1] * step).sum() == pytest.approx(difference / 2e-6, rel=1e-5)


def test_denoiser_keeps_a_smooth_effect_and_drops_noise():
    rng, ones = np.random.default_rng(0), np.ones(1000)
    positions = np.c_[ones, rng.normal(size=(1000, 2))]
    denoiser, effect = Denoiser(positions, ones, ones), 0.5 * np.tanh(positions[:, 1])
    folds = effect / 5 + rng.normal(size=(5, 1000)) / 5**0.5
    assert np.std(denoiser.filter(folds) - effect) < 0.2 * np.std(folds.sum(0) - effect)
    np.testing.assert_allclose(denoiser.filter(np.tile(effect / 5, (5, 1))), effect, atol=1e-9)


def make_counting(n_events=2000):
    is_signal = np.arange(2 * n_events) < n_events
    processes, weights = np.where(is_signal, "s", "b"), np.where(is_signal, 50, 1000) / n_events
    return is_signal, sq.Simulation(
        processes, weights, factors={"mu": "s"}, rates={"norm": {"b": 0.2}}
    )


@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_discrete_output_gets_the_brute_force_intervals(seed):
    (is_signal, simulation), rng = make_counting(), np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(8, 9), 2)
    values = np.where(is_signal, *(rng.choice(8, len(is_signal), p=x) for x in shares))

    def compute_error(labels):
        columns = (
            simulation.weights,
            simulation.weights**2,
            *simulation.weights * simulation.scores.T,
        )
        yields, variances, *slopes = (np.bincount(labels, x) for x in columns)
        return (
            np.linalg.inv(slopes / (yields + variances) @ np.transpose(slopes) + np.diag([0, 1]))[
                0, 0
            ]
            ** 0.5
        )

    best = min(
        compute_error(np.searchsorted(x, values)) for x in itertools.combinations(range(7), 3)
    )
    binning = optimize_binning(simulation, values, interest="mu", n_bins=4)
    assert compute_error(binning.predict_bins(values)) == pytest.approx(best, rel=1e-9)
    assert binning.template_error == pytest.approx(best, rel=1e-3)


def test_scale_of_one_output_does_not_matter():
    is_signal, simulation = make_counting()
    values = np.random.default_rng(0).normal(size=len(is_signal)) + 1.5 * is_signal
    outputs = values, np.exp(12 * values), 1e9 + values, -values
    errors = [
        optimize_binning(simulation, x, interest="mu", n_bins=4).template_error for x in outputs
    ]
    np.testing.assert_allclose(errors, errors[0], rtol=2e-3)


def test_sentinels_and_redundant_columns_do_no_harm():
    (is_signal, simulation), rng = make_counting(), np.random.default_rng(0)
    first, second = rng.normal(size=(2, len(is_signal))) + 1.2 * is_signal
    second[rng.random(len(second)) < 0.3] = -999
    outputs = first, np.c_[first, second, 2 * first, np.ones_like(first)]
    alone, together = (optimize_binning(simulation, x, interest="mu", n_bins=4) for x in outputs)
    assert together.standard_error < 0.95 * alone.standard_error


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_bins": N_BINS | {"tr": 2}}, sq.ContractError, "n_bins has the unknown channel 'tr'"),
        ({"n_bins": {"sr": 2}}, sq.ContractError, "no entry for the channel 'cr'"),
        ({"n_bins": 257}, sq.ContractError, "from 1 to 256"),
        ({"n_bins": N_BINS | {"cr": FixedBins([1, 0])}}, sq.ContractError, "strictly ascending"),
        ({"n_bins": N_BINS | {"cr": FixedBins([0, 99])}}, sq.RefusalError, "bin 2 of channel 'cr'"),
        ({"interest": "nu"}, sq.ContractError, "interest='nu'"),
        (
            {"shifts": {"a": ShiftedEvents(np.ones((5, 2)))}},
            sq.ContractError,
            r"shifts\['a'\].outputs must have shape \(12000, 2\)",
        ),
        (
            {"shifts": {"a": ShiftedEvents(simulate(1).outputs)}},
            sq.ContractError,
            r"shifts\['a'\] is misaligned",
        ),
        (
            {"shifts": {"a": ShiftedEvents(np.full((12000, 2), np.nan))}},
            sq.ContractError,
            r"outputs\[0\] is not finite",
        ),
        ({"shifts": {"a": np.ones(3)}}, TypeError, "must be a ShiftedEvents"),
        (
            {"alternatives": {"a": AlternativeSample("z", [[0, 0]], [1])}},
            sq.ContractError,
            "unknown process 'z'",
        ),
        (
            {"alternatives": {"a": AlternativeSample("top", [[0, 0]], [1])}},
            sq.ContractError,
            "channels is required",
        ),
        (
            {"alternatives": {"a": AlternativeSample("top", [[0, 0]], [1], ["tr"])}},
            sq.ContractError,
            "unknown channel 'tr'",
        ),
        (
            {"constraints": sq.BinConstraints(min_effective_counts={"z": 1})},
            sq.ContractError,
            "unknown process 'z'",
        ),
        (
            {"constraints": sq.BinConstraints(min_effective_counts={"top": 500})},
            sq.RefusalError,
            r"channel 'sr'.*\('top',\)\]=500. At most 2 bins",
        ),
    ],
)
def test_invalid_input_is_named(events, options, error, message):
    with pytest.raises(error, match=message):
        fit(events, **options)


def test_unidentified_interest_is_refused():
    is_signal, simulation = make_counting()
    free = sq.Simulation(
        np.where(is_signal, "s", "b"), simulation.weights, factors={"mu": "s", "k": "b"}
    )
    with pytest.raises(sq.RefusalError, match="no information on interest='mu'"):
        optimize_binning(free, np.arange(len(is_signal)), interest="mu", n_bins=1)


def test_fit_quantizer_refuses_counts_by_process(base):
    constraints = sq.BinConstraints(min_effective_counts={"b": 5})
    with pytest.raises(sq.RefusalError, match="does not support min_effective_counts"):
        sq.fit_quantizer(sq.ScoreSample(base), n_bins=6, constraints=constraints)


def test_search_beats_the_manual_binning(shared):
    case = SimpleNamespace(**runpy.run_path(str(shared / "cases" / "search_analysis.py")))
    x = case.generate_events(0, 20)
    simulation = sq.Simulation(
        x.processes,
        x.weights,
        channels=x.channels,
        factors={"mu": "signal"},
        rates=case.RATES,
        variations=x.variations,
    )
    shifts = {name: tuple(ShiftedEvents(*part) for part in pair) for name, pair in x.shifts.items()}
    binning = optimize_binning(
        simulation, x.outputs, interest="mu", n_bins=case.BIN_COUNTS, shifts=shifts
    )
    rules, samples = (
        (binning.predict_bins, case.fit_manual_binning(x)),
        [case.generate_events(seed, 20) for seed in (1, 2, 3)],
    )
    fitted, manual = (np.mean([case.compute_mu_error(x, rule) for x in samples]) for rule in rules)
    assert fitted < 0.93 * manual
    assert binning.template_error == pytest.approx(
        case.compute_mu_error(x, binning.predict_bins), rel=0.01
    )
    assert case.compute_background_effective_counts(x, binning.predict_bins).min() >= 25


def test_higgs_features_give_a_fitted_workspace(shared):
    data = np.load(shared / "data" / "higgs_energy_scale.npz")
    nominal, up, down = (data[f"features_tes_{scale:.4f}"] for scale in (1, 1.05, 0.95))
    simulation = sq.Simulation(
        data["detailed_labels"],
        data["weights"],
        factors={"mu": "htautau"},
        rates={"z": {"ztautau": 0.05}},
    )
    shifts = {"energy_scale": (ShiftedEvents(up), ShiftedEvents(down))}
    binning = optimize_binning(simulation, nominal, interest="mu", n_bins=8, shifts=shifts)
    model = (workspace := binning.templates.to_pyhf("mu")).model()
    start = np.array(model.config.suggested_init())
    start[model.config.par_slice("energy_scale")] = 0.5
    fitted = fit_with_minuit(workspace.data(model), model, start.tolist())[:, 0]
    assert fitted[model.config.poi_index] == pytest.approx(1, abs=0.02 * binning.template_error)
    assert fitted[model.config.par_slice("energy_scale")] == pytest.approx(0, abs=0.02)
    # Profiling multiplies this error by 47, and HESSE's Hessian is then not positive definite.
    error = compute_hessian_error(model, workspace.data(model))
    assert binning.template_error == pytest.approx(error, rel=1e-3)


def compute_hessian_error(model, data):
    """The error from central differences of pyhf's likelihood, along decorrelated directions."""
    inits = np.array(model.config.suggested_init())

    def differentiate(first, second):
        signs = itertools.product((1, -1), repeat=2)
        values = (-a * b * model.logpdf(inits + a * first + b * second, data)[0] for a, b in signs)
        return sum(values) / 4

    def compute_hessian(steps):
        return np.array([[differentiate(a, b) for a in steps] for b in steps])

    steps = 1e-3 * np.eye(len(inits))
    eigenvalues, eigenvectors = np.linalg.eigh(compute_hessian(steps))
    steps = 5e-3 * (eigenvectors / np.sqrt(eigenvalues)).T @ steps  # in standard errors
    hessian = (16 * compute_hessian(steps) - compute_hessian(2 * steps)) / 12  # Richardson
    column = steps[:, model.config.poi_index]
    return (column @ np.linalg.solve(hessian, column)) ** 0.5


@pytest.mark.parametrize("n_columns", [1, 2])
@pytest.mark.parametrize("cuts", [np.arange(1, 10) / 10, np.arange(-20, 40) * 12.3])
def test_output_equal_to_fixed_cut_is_in_lower_bin(cuts, n_columns):
    values = np.r_[cuts, cuts + 1e-9]
    outputs = np.column_stack([values, -values])[:, :n_columns]
    simulation = sq.Simulation(["s"] * len(values), np.ones(len(values)), factors={"mu": "s"})
    binning = optimize_binning(simulation, outputs, interest="mu", n_bins=FixedBins(cuts))
    np.testing.assert_array_equal(binning.predict_bins(outputs), np.searchsorted(cuts, values))


def test_alternative_sample_without_a_channel_is_rejected(events):
    sample = events.options["alternatives"]["generator"]
    for mask, message in (sample.channels != "cr", "no event in channel 'cr'"), (0, "are all 0"):
        partial = AlternativeSample("top", sample.outputs, sample.weights * mask, sample.channels)
        with pytest.raises(sq.ContractError, match=message):
            fit(events, alternatives={"generator": partial})
