"""Truth-level scores, templates, and their agreement with a pyhf fit."""

import numpy as np
import pyhf
import pytest

import scorequant_jax as sq

N_EVENTS = 20_000
STEP, CORNERS = 1e-3, [(1, 1), (1, -1), (-1, 1), (-1, -1)]


def make_simulation(name, seed=0):
    rng, is_signal = np.random.default_rng(seed), np.arange(N_EVENTS) < N_EVENTS // 2
    x = rng.normal(size=N_EVENTS) + 1.5 * is_signal
    weights = np.where(is_signal, 50, 1000) / (N_EVENTS // 2)
    if name == "finite":
        weights = (
            weights * rng.lognormal(size=N_EVENTS) * np.where(rng.random(N_EVENTS) < 0.2, -1, 1)
        )
    shift = np.where(is_signal, 0, 0.1 * x)
    options = {
        "normalization": {"factors": {"mu": "signal", "scale": "background"}},
        "shape": {"variations": {"shift": (weights * np.exp(shift), weights * np.exp(-shift))}},
        "finite": {"rates": {"norm": {"background": 0.2}}},
    }[name]
    processes = np.where(is_signal, "signal", "background")
    return sq.Simulation(processes, weights, **{"factors": {"mu": "signal"}} | options), x


@pytest.mark.parametrize("name", ["normalization", "shape", "finite"])
def test_standard_errors_match_pyhf(name):
    (simulation, x), mc = make_simulation(name), name == "finite"
    criterion = simulation.criterion("mu", mc_uncertainty=mc)
    result = sq.fit_quantizer(simulation.sample(x), n_bins=8, criterion=criterion)
    workspace = simulation.templates(result).to_pyhf("mu")

    pyhf.set_backend("numpy", "minuit")
    model = workspace.model()
    data, nominal = workspace.data(model), np.array(model.config.suggested_init())
    minuit = pyhf.infer.mle.fit(data, model, return_uncertainties=True)[:, 1]

    # Minuit's Hessian is accurate to about 1%, so also take finite differences of the likelihood.
    def compute_curvature(a, b):
        corners = [s * t * model.logpdf(nominal + s * a + t * b, data)[0] for s, t in CORNERS]
        return -sum(corners) / (4 * STEP**2)

    steps = STEP * np.eye(len(nominal))
    exact = np.sqrt(
        np.diag(np.linalg.inv([[compute_curvature(a, b) for a in steps] for b in steps]))
    )
    for parameter in simulation.parameter_names:
        predicted = result.train_report.standard_error(parameter)
        index = model.config.par_slice(parameter).start
        assert predicted == pytest.approx(minuit[index], rel=0.01)
        assert predicted == pytest.approx(exact[index], rel=1e-4)
    if mc:  # check that the agreement depends on mc_uncertainty
        without_mc = sq.information_report(
            simulation.scores,
            result.labels,
            simulation.weights,
            criterion=sq.DOptimality(prior={1: 1}),
        )
        assert without_mc.standard_error(0) < 0.95 * result.train_report.standard_error("mu")


SIGNAL = np.array([0.02, 0.08, 0.2, 0.3, 0.25, 0.15])
BACKGROUND = np.array([400.0, 300, 180, 85, 28, 7])


def make_binned_simulation(signal=SIGNAL, background=BACKGROUND, **options):
    """Return a simulation with one event per process and bin, and its labels."""
    processes, weights = np.repeat(["signal", "background"], 6), np.r_[signal, background]
    simulation = sq.Simulation(processes, weights, factors={"mu": "signal"}, **options)
    return simulation, np.tile(np.arange(6), 2)


def export_model(simulation, labels, **options):
    workspace = simulation.templates(labels).to_pyhf("mu", **options)
    model = workspace.model()
    return workspace.data(model), model


@pytest.mark.parametrize(("high", "low"), [(1.45, 0.55), (1.45, 1 / 1.45), (1, 0.5), (1.3, 1.1)])
def test_variation_matches_inputs_and_keeps_yields_positive(high, low):
    pyhf.set_backend("numpy")
    tilt = np.linspace(-0.05, 0.05, 6)
    up, down = high * BACKGROUND * (1 + tilt), low * BACKGROUND * (1 - tilt)
    variations = {"theory": (np.r_[SIGNAL, up], np.r_[SIGNAL, down])}
    _, model = export_model(*make_binned_simulation(variations=variations))

    def compute_background(pull):
        parameters = [{"mu": 0, "theory": pull}[name] for name in model.config.par_order]
        return model.expected_actualdata(parameters)

    for pull, expected in [(1, up), (0, BACKGROUND), (-1, down)]:
        np.testing.assert_allclose(compute_background(pull), expected)
    assert all((compute_background(pull) > 0).all() for pull in (-5, -3, 3, 5))


def test_normalization_variation_extrapolates_exponentially():
    pyhf.set_backend("numpy")
    variations = {"theory": np.r_[SIGNAL, 1.45 * BACKGROUND]}
    _, model = export_model(*make_binned_simulation(variations=variations))
    parameters = [{"mu": 1, "theory": -3}[name] for name in model.config.par_order]
    np.testing.assert_allclose(model.expected_actualdata(parameters), SIGNAL + 0.55**3 * BACKGROUND)


def test_bounds_hold_fit_and_limit_of_weak_signal():
    simulation, labels = make_binned_simulation()
    error = (SIGNAL**2 / (SIGNAL + BACKGROUND)).sum() ** -0.5
    pyhf.set_backend("numpy", "minuit")
    data, model = export_model(simulation, labels)
    [[_, actual]] = pyhf.infer.mle.fit(data, model, return_uncertainties=True)
    assert actual == pytest.approx(error, rel=0.01)
    assert pyhf.infer.mle.fit(25 * SIGNAL + BACKGROUND, model)[0] == pytest.approx(25, abs=0.2)

    pyhf.set_backend("numpy", "scipy")
    for observed in (None, SIGNAL + BACKGROUND):
        data, model = export_model(simulation, labels, observed=observed)
        _, expected_limits = pyhf.infer.intervals.upper_limits.upper_limit(data, model)
        assert expected_limits[2] == pytest.approx(1.96 * error, rel=0.1)
    assert model.config.suggested_bounds()[0][0] == 0  # as the default test statistic requires


def test_bounds_hold_observed_excess():
    pyhf.set_backend("numpy", "scipy")
    simulation, labels = make_binned_simulation(signal=50 * SIGNAL)
    data, model = export_model(simulation, labels, observed=40 * 50 * SIGNAL + BACKGROUND)
    assert pyhf.infer.mle.fit(data, model)[0] == pytest.approx(40, rel=0.01)


def test_workspace_follows_mc_uncertainty_of_criterion():
    simulation, labels = make_binned_simulation()

    def has_staterror(**options):
        return "staterror_bins" in export_model(simulation, labels, **options)[1].config.parameters

    assert not has_staterror()
    simulation.criterion("mu", mc_uncertainty=True)
    assert has_staterror() and not has_staterror(mc_uncertainty=False)
    simulation.criterion("mu")
    with pytest.raises(sq.ContractError, match="with and without mc_uncertainty"):
        has_staterror()


def make_small_simulation(**options):
    defaults = {
        "factors": {"mu": ["s"]},
        "rates": {"norm": {"b": 0.1}},
        "variations": {"shape": [1.0, 3.0, -1.5, 0, 4.0]},
    }
    return sq.Simulation(list("sbbbs"), [1.0, 2.0, -1.0, 0, 4.0], **defaults | options)


def test_scores_and_templates_match_expected_values():
    simulation = make_small_simulation()
    assert simulation.prior == {"norm": 1, "shape": 1}
    expected = [[1, 0, 0], [0, 0.1, 0.5], [0, 0.1, 0.5], [0, 0.1, 0], [1, 0, 0]]
    np.testing.assert_allclose(simulation.scores, expected)
    templates = simulation.templates([0, 1, 1, -1, 1])
    frame = templates.to_frame()
    assert frame.loc[("b", 1)].to_dict() == {
        "yield": 1,
        "variance": 5,
        "shape_up": 1.5,
        "shape_down": 0.5,
    }
    signal = templates.to_hist()["s"]
    assert signal.values().tolist() == [1, 4] and signal.variances().tolist() == [1, 16]
    assert templates.to_pyhf("mu", observed=[2, 7]).observations == {"bins": [2, 7]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: make_small_simulation(factors={"mu": "signal"}),
            r"unknown process 'signal'.*\['s', 'b'\]",
        ),
        (lambda: make_small_simulation(factors={"norm": "s"}), "'norm' is repeated"),
        (lambda: make_small_simulation(rates={"norm": 0.1}), "name the processes"),
        (
            lambda: make_small_simulation(variations={"shape": np.ones(5)}).scores,
            r"weights\[3\] is 0",
        ),
        (lambda: make_small_simulation(variations={"shape": np.ones(4)}), r"shape \(5,\)"),
        (
            lambda: sq.Simulation(["s", None], [1, 1], factors={"mu": "s"}),
            r"processes\[1\] is missing",
        ),
        (lambda: sq.Simulation(["s"], [np.nan], factors={"mu": "s"}), "not finite"),
        (
            lambda: sq.ScoreSample([1, 2], processes=make_small_simulation().processes),
            r"shape \(2,\)",
        ),
        (lambda: sq.ScoreSample([1, 2], provenance="exact"), "ScoreProvenance"),
        (
            lambda: make_small_simulation().templates([0, 1, 2, 0, 0], 2),
            r"labels\[2\] is out of range",
        ),
        (
            lambda: make_small_simulation().templates([0, 0, 1, 0, 0]).to_pyhf("mu"),
            "bin 1 has expected count -1",
        ),
        (lambda: make_small_simulation().templates([0] * 5).to_pyhf("nu"), "'nu' is not one"),
    ],
)
def test_invalid_input_error_names_cause(call, message):
    with pytest.raises(sq.ScoreQuantError, match=message):
        call()


def test_rate_and_variation_of_one_name_multiply_in_pyhf():
    weights, up, down = np.array([[2.0, 30.0, 10.0], [2.0, 33.0, 9.0], [2.0, 28.0, 12.0]])
    simulation = sq.Simulation(
        ["s", "b", "b"],
        weights,
        channels=[1, 1, 2],
        factors={"mu": "s"},
        rates={"theory": {"b": (0.2, -0.1)}},
        variations={"theory": (up, down)},
    )
    assert simulation.parameter_names == ("mu", "theory")
    np.testing.assert_allclose(
        simulation.scores[:, 1], [0, 2.5 / 30, -0.15] + np.log(1.2 / 0.9) / 2 * np.array([0, 1, 1])
    )
    model = simulation.templates([0, 0, 0]).to_pyhf("mu").model()
    for pull, expected in (1, [2 + 1.2 * 33, 1.2 * 9]), (-1, [2 + 0.9 * 28, 0.9 * 12]):
        values = [{"mu": 1, "theory": pull}[name] for name in model.config.par_order]
        np.testing.assert_allclose(model.expected_actualdata(values), expected)
    with pytest.raises(sq.ContractError, match="opposite signs"):
        sq.Simulation(["b"], [1.0], rates={"norm": {"b": (1.2, 0.9)}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variations": {"scale": 1.1}}, r"variations\['scale'\] must have shape \(2,\)"),
        ({"rates": {"mu": {"b": 0.1}}}, "'mu' is repeated: a free factor"),
    ],
)
def test_invalid_parameter_is_named(options, message):
    with pytest.raises(sq.ContractError, match=message):
        sq.Simulation(["s", "b"], [1.0, 2.0], factors={"mu": "s"}, **options)
