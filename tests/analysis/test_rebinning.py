"""`rebin_workspace` against pyhf's likelihood and against brute force."""

import copy
import itertools
import json

import numpy as np
import pyhf
import pytest
from hypothesis import given, settings, strategies as st

import scorequant_jax as sq
from scorequant_jax.analysis.histfactory import Model
from scorequant_jax.cli.main import main


def make_workspace(seed, sizes=(7, 6), types=("staterror", "shapesys")):
    """A random workspace with every scalar modifier, and the per-bin modifiers in `types`."""
    rng, channels = np.random.default_rng(seed), []

    def modifier(name, kind, data=None):
        return {"name": name, "type": kind, "data": data}

    for index, size in enumerate(sizes):
        signal, first, second = rng.uniform([[0.1], [20], [5]], [[12], [90], [60]], (3, size))
        up, down = (first * rng.uniform(0.8, 1.2, (2, size))).tolist()
        samples = {
            "signal": (signal, [modifier("mu", "normfactor"), modifier("lumi", "lumi")]),
            "first": (
                first,
                [
                    modifier("shape", "histosys", {"hi_data": up, "lo_data": down}),
                    modifier("rate", "normsys", {"hi": 1.2, "lo": 0.9}),
                ],
            ),
            "second": (second, [modifier("free", "normfactor"), modifier("lumi", "lumi")]),
        }
        for kind, name, sample in [
            ("staterror", f"stat{index}", "first"),
            ("staterror", f"stat{index}", "second"),
            ("shapesys", f"sys{index}", "second"),
            ("shapefactor", "data_driven", "first"),
        ]:
            errors = (samples[sample][0] * rng.uniform(0.02, 0.2, size)).tolist()
            if kind in types:
                samples[sample][1].append(
                    modifier(name, kind, None if kind == "shapefactor" else errors)
                )
        samples = [{"name": k, "data": x.tolist(), "modifiers": m} for k, (x, m) in samples.items()]
        channels.append({"name": f"c{index}", "samples": samples})
    lumi = {"auxdata": [1.0], "sigmas": [0.03], "inits": [1.0], "bounds": [[0.5, 1.5]]}
    parameters = [{"name": "lumi"} | lumi, {"name": "free", "inits": [1.4]}]
    return {
        "channels": channels,
        "observations": [
            {"name": f"c{i}", "data": rng.poisson(90, n).tolist()} for i, n in enumerate(sizes)
        ],
        "measurements": [{"name": "fit", "config": {"poi": "mu", "parameters": parameters}}],
        "version": "1.0.0",
    }


def compute_pyhf_error(workspace):
    """The Asimov error from the numerical derivatives of pyhf's own expectations."""
    model = pyhf.Workspace(workspace).model()
    inits, n_bins = np.array(model.config.suggested_init()), model.config.nmaindata
    steps = 1e-5 * np.eye(len(inits))
    jacobian = [model.expected_data(inits + x) - model.expected_data(inits - x) for x in steps]
    variances = list(model.expected_data(inits)[:n_bins])
    for name in model.config.auxdata_order:
        parameters = model.config.param_set(name)
        is_poisson = parameters.pdf_type == "poisson"
        counts = parameters.factors * inits[model.config.par_slice(name)] if is_poisson else None
        variances += list(np.square(parameters.width()) if counts is None else counts)
    factors = np.array(jacobian) / 2e-5 / np.sqrt(variances)
    is_floating = ~np.array(model.config.suggested_fixed())
    covariance = np.linalg.inv(factors[is_floating] @ factors[is_floating].T)
    index = is_floating[: model.config.poi_index].sum()
    return covariance[index, index] ** 0.5


def merge_by_hand(workspace, starts):
    merged = copy.deepcopy(workspace)
    for channel, observation, own in zip(
        merged["channels"], merged["observations"], starts, strict=True
    ):

        def add(values, power=1, own=own):
            return [
                sum(part**power) ** (1 / power)
                for part in np.split(np.array(values, float), own[1:])
            ]

        observation["data"] = add(observation["data"])
        for sample in channel["samples"]:
            sample["data"] = add(sample["data"])
            for modifier in sample["modifiers"]:
                if modifier["type"] == "histosys":
                    modifier["data"] = {k: add(v) for k, v in modifier["data"].items()}
                elif modifier["type"] in ("staterror", "shapesys"):
                    modifier["data"] = add(modifier["data"], 2)
    return json.loads(json.dumps(merged))


def list_starts(size, n_bins):
    return [(0, *cuts) for cuts in itertools.combinations(range(1, size), n_bins - 1)]


def test_merge_equals_manual_merge_and_errors_equal_pyhf():
    workspace = make_workspace(0)
    original = pyhf.Workspace(workspace)
    result = sq.analysis.rebin_workspace(original, n_bins={"c0": 3, "c1": 2})
    assert isinstance(result.workspace, pyhf.Workspace)
    assert dict(original) == workspace
    assert [sum(x, []) for x in result.bin_groups.values()] == [list(range(7)), list(range(6))]  # noqa: RUF017
    expected = merge_by_hand(
        workspace, [[x[0] for x in groups] for groups in result.bin_groups.values()]
    )
    first, second = result.workspace.model(), pyhf.Workspace(expected).model()
    values = np.random.default_rng(0).uniform(0.6, 1.4, first.config.npars)
    data = pyhf.Workspace(expected).data(second)
    np.testing.assert_allclose(result.workspace.data(first), data)
    np.testing.assert_allclose(first.logpdf(values, data), second.logpdf(values, data))
    assert result.error_before == pytest.approx(compute_pyhf_error(workspace), rel=1e-6)
    assert result.error_after == pytest.approx(compute_pyhf_error(expected), rel=1e-6)


def test_shared_shapefactor_matches_brute_force_with_pyhf():
    workspace = make_workspace(1, (6, 6), ("staterror", "shapefactor"))
    result = sq.analysis.rebin_workspace(workspace, n_bins=3)
    errors = [compute_pyhf_error(merge_by_hand(workspace, [x, x])) for x in list_starts(6, 3)]
    assert result.bin_groups["c0"] == result.bin_groups["c1"]
    assert result.error_after == pytest.approx(min(errors), rel=1e-6)
    assert result.error_before == pytest.approx(compute_pyhf_error(workspace), rel=1e-6)
    with pytest.raises(sq.ContractError, match="'c0' and channel 'c1', which share"):
        sq.analysis.rebin_workspace(workspace, n_bins={"c0": 3, "c1": 2})


@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_search_finds_the_brute_force_optimum(seed):
    workspace = make_workspace(seed, (6, 5))
    candidates = itertools.product(list_starts(6, 3), list_starts(5, 2))
    merged = [merge_by_hand(workspace, starts) for starts in candidates]
    best = min(
        sq.analysis.rebin_workspace(x, n_bins={"c0": None, "c1": None}).error_before for x in merged
    )
    result = sq.analysis.rebin_workspace(workspace, n_bins={"c0": 3, "c1": 2})
    assert result.error_after == pytest.approx(best, rel=1e-9)


def test_model_equals_pyhf_at_any_pull():
    workspace = make_workspace(2, (4,), ())
    model, reference = (
        Model(workspace, workspace["measurements"][0], "mu"),
        pyhf.Workspace(workspace).model(),
    )
    order = [model.names.index(name) for name in reference.config.par_order]
    for values in np.random.default_rng(0).uniform(-2, 2, (20, len(order))):
        yields, jacobian = model.evaluate_channel("c0", values)
        np.testing.assert_allclose(yields.sum(0), reference.expected_actualdata(values[order]))
        for step, column in zip(1e-6 * np.eye(len(order)), jacobian.T, strict=True):
            up, down = (reference.expected_actualdata((values + x)[order]) for x in (step, -step))
            np.testing.assert_allclose(column, (up - down) / 2e-6, atol=1e-5)


def test_per_bin_settings_and_fixed_parameters_carry_over():
    workspace = make_workspace(3)
    bounds = [[0.1 * (1 + index), 5.0 + index] for index in range(7)]
    workspace["measurements"][0]["config"]["parameters"] += [
        {"name": "stat0", "inits": [1.0] * 7, "bounds": bounds, "sigmas": [0.1] * 7},
        {"name": "sys1", "factors": [50.0] * 6, "auxdata": [50.0] * 6, "inits": [1.3] * 6},
        {"name": "sys0", "fixed": True},
        {"name": "shape", "fixed": True, "inits": [0.5]},
    ]
    result = sq.analysis.rebin_workspace(workspace, n_bins=3)
    stat, shapesys = result.workspace["measurements"][0]["config"]["parameters"][2:4]
    assert stat["bounds"] == [[bounds[x[0]][0], bounds[x[-1]][1]] for x in result.bin_groups["c0"]]
    nominal = np.sum([x["data"] for x in workspace["channels"][0]["samples"][1:]], 0)
    sigmas = [0.1 * np.linalg.norm(nominal[x]) / nominal[x].sum() for x in result.bin_groups["c0"]]
    np.testing.assert_allclose(stat["sigmas"], sigmas)
    np.testing.assert_allclose(shapesys["auxdata"], shapesys["factors"])
    assert result.error_before == pytest.approx(compute_pyhf_error(workspace), rel=1e-6)
    assert result.error_after == pytest.approx(compute_pyhf_error(result.workspace), rel=1e-6)


def test_merged_bins_meet_the_minima_and_absorb_empty_bins():
    signal, background = [0, 1, 2, 0, 4, 5], [0, 90, 20, 0, 3, 0]
    simulation = sq.Simulation(["s"] * 6 + ["b"] * 6, [1.0] * 12, factors={"mu": "s"})
    workspace = simulation.templates([*range(6)] * 2).to_dict("mu")
    for sample, data in zip(workspace["channels"][0]["samples"], (signal, background), strict=True):
        sample["data"] = data
    for minimum, expected in (0, [90, 20, 3]), (5, [90, 23]):
        result = sq.analysis.rebin_workspace(workspace, n_bins=5, min_yield=minimum)
        assert result.workspace["channels"][0]["samples"][1]["data"] == expected
    with pytest.raises(sq.RefusalError, match=r"channel 'bins'.*min_yield=500"):
        sq.analysis.rebin_workspace(workspace, n_bins=2, min_yield=500)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x.pop("observations"), {}, "'observations' is missing"),
        (
            lambda x: x["channels"][0]["samples"][1]["data"].pop(),
            {},
            "sample 'first' of channel 'c0'",
        ),
        (lambda x: x["channels"][0]["samples"][0]["modifiers"][0].update(type="x"), {}, "type 'x'"),
        (lambda x: x["observations"][1].update(data=[np.nan] * 6), {}, "observation of 'c1'"),
        (len, {"n_bins": {"c0": 2, "c9": 2}}, "unknown channel 'c9'"),
        (len, {"n_bins": {"c0": 2}}, "no entry for the channel 'c1'"),
        (len, {"n_bins": 0}, "n_bins must be"),
        (len, {"interest": "nu"}, "interest='nu'"),
        (len, {"measurement": "other"}, "measurement='other'"),
        (len, {"min_yield": -1}, "min_yield must be"),
    ],
)
def test_invalid_input_is_named(change, options, message):
    change(workspace := make_workspace(0))
    with pytest.raises(sq.ContractError, match=message):
        sq.analysis.rebin_workspace(workspace, **{"n_bins": 3} | options)


def test_rebin_command_writes_the_workspace(tmp_path, capsys):
    source, output = tmp_path / "fine.json", tmp_path / "merged.json"
    source.write_text(json.dumps(workspace := make_workspace(0)), encoding="utf-16")
    assert (
        main(["rebin", str(source), "--bins", "c0=3,c1=keep", "--out", str(output), "--json"]) == 0
    )
    expected = sq.analysis.rebin_workspace(workspace, n_bins={"c0": 3, "c1": None})
    assert json.loads(capsys.readouterr().out)["bin_groups"] == expected.bin_groups
    assert json.loads(output.read_text()) == expected.workspace
    assert len(expected.bin_groups["c1"]) == 6
    assert main(["rebin", str(source), "--bins", "3", "--out", str(source)]) == 1
    source.write_text("{")
    assert main(["rebin", str(source), "--bins", "3", "--out", str(output)]) == 1
    errors = capsys.readouterr().err
    assert "would overwrite the input" in errors
    assert "fine.json: it is not valid JSON" in errors


def test_staterror_name_shared_by_channels_keeps_each_channels_settings():
    separate = make_workspace(4)
    separate["channels"].reverse()  # pyhf orders the values by channel name
    shared = json.loads(json.dumps(separate).replace("stat1", "stat0"))
    settings = {
        "inits": np.linspace(0.9, 1.1, 13).tolist(),
        "sigmas": np.linspace(0.02, 0.2, 13).tolist(),
    }
    shared["measurements"][0]["config"]["parameters"].append({"name": "stat0"} | settings)
    for name, bins in ("stat0", slice(7)), ("stat1", slice(7, 13)):
        entry = {"name": name} | {key: values[bins] for key, values in settings.items()}
        separate["measurements"][0]["config"]["parameters"].append(entry)
    result, expected = (sq.analysis.rebin_workspace(x, n_bins=3) for x in (shared, separate))
    assert result.bin_groups == expected.bin_groups
    assert result.error_before == pytest.approx(compute_pyhf_error(shared), rel=1e-6)
    assert result.error_after == pytest.approx(compute_pyhf_error(result.workspace), rel=1e-6)
    assert result.error_after == pytest.approx(compute_pyhf_error(expected.workspace), rel=1e-6)
