"""Conversion of command-line options to a criterion and a solver config."""

import scorequant_jax as sq
from scorequant_jax._base.errors import ContractError
from scorequant_jax.cli.arguments import CRITERIA, SOLVERS
from scorequant_jax.cli.readers.columns import find_column
from scorequant_jax.solvers.base import Config
from scorequant_jax.tasks.api import get_default_config


def resolve_fit_options(
    sample: sq.ScoreSample,
    names: tuple[str, ...],
    *,
    criterion: str | None,
    solver: str | None,
    interest: list[str] | None,
    prior: list[tuple[str, float]] | None,
    seed: int,
    restarts: int | None,
    mc_uncertainty: bool = False,
    constraints: sq.BinConstraints | None = None,
) -> tuple[sq.Criterion, Config]:
    """Return the criterion and the config. `solver=None` selects the default of `fit_quantizer`."""
    criterion = criterion or ("profiled" if interest else "trace" if solver == "kmeans" else "d")
    if (criterion == "profiled") != bool(interest):
        raise ContractError("--criterion profiled and --interest must be used together")
    sigmas = {find_column(names, name): sigma for name, sigma in prior or ()}
    if len(sigmas) < len(prior or ()):
        raise ContractError(f"--prior lists a parameter twice; got {prior}")
    args = [[find_column(names, name) for name in interest]] if interest else []
    objective = getattr(sq, CRITERIA[criterion])(*args, prior=sigmas, mc_uncertainty=mc_uncertainty)

    if solver:
        config_type = getattr(sq, SOLVERS[solver])
    else:
        config_type = type(get_default_config(objective, sample, constraints))
    if objective._family not in config_type._quantizer_families + config_type._partition_families:
        raise ContractError(
            f"--solver {solver} does not support --criterion {criterion}. Omit --solver"
        )
    config = config_type(seed=seed, **{} if restarts is None else {"solver_restarts": restarts})
    return objective._resolve(names, len(names)), config
