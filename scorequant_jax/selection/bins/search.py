"""Selection of `n_bins` or of a solver config by cross-validated retention."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import validate_names
from scorequant_jax._base.errors import ArgumentError, ContractError, RefusalError, ScoreQuantError
from scorequant_jax._base.progress import show_progress
from scorequant_jax._base.status import Status
from scorequant_jax._base.typing import PathLike
from scorequant_jax.criteria.base import Criterion, validate_criterion
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.providers.base import ScoreProvider
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.selection.bins.folds import CrossValidator, SolverConfig, compute_standard_error
from scorequant_jax.selection.leaderboard import (
    LeaderboardRow,
    check_any_scored,
    format_error,
    get_best_row,
    sort_by_score,
)
from scorequant_jax.sources.samples import Source
from scorequant_jax.tasks.api import fit_quantizer

_RESULT_COLUMNS = ["retention", "retention_error", "train_retention", "error"]


@dataclasses.dataclass(frozen=True, eq=False)
class BinCountResult:
    """The result of `select_n_bins`.

    Attributes:
        n_bins: The minimum number of bins that reaches `target_retention`.
        quantizer: A quantizer with `n_bins` bins, fitted on all rows.
        table: One row per evaluated `n_bins`, in ascending order. The other columns are the mean
            held-out `retention`, its standard error `retention_error`, the mean `train_retention`,
            and `error`, the message of a failed fit.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> sample = sq.ScoreSample(np.random.default_rng(0).normal(size=400))
        >>> result = sq.selection.select_n_bins(
        ...     sample, target_retention=0.72, max_bins=3, config=sq.ScalarDPConfig()
        ... )
        >>> result.table["n_bins"].tolist(), result.quantizer.n_bins
        ([2, 3], 3)
    """

    n_bins: int
    quantizer: Quantizer
    table: pd.DataFrame


@dataclasses.dataclass(frozen=True, eq=False)
class ConfigRanking:
    """The result of `rank_configs`.

    Attributes:
        leaderboard: One row per `config`, by descending `retention`. It has the metric and `error`
            columns of `BinCountResult.table`, plus `gap` (the best retention minus this one),
            `gap_error` (its standard error, from paired folds) and `within_one_se`
            (`gap <= gap_error`).
        best: The first row of `leaderboard`.
        quantizer: The quantizer that the best config fits on all rows.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> sample = sq.ScoreSample(np.random.default_rng(0).normal(size=(400, 3)))
        >>> configs = {"exchange": sq.DExchangeConfig()}
        >>> ranking = sq.selection.rank_configs(sample, configs, n_bins=6, n_folds=2)
        >>> ranking.best["config"], ranking.best["gap"], ranking.quantizer.n_bins
        ('exchange', 0.0, 6)
    """

    leaderboard: pd.DataFrame
    best: LeaderboardRow
    quantizer: Quantizer


def select_n_bins(
    source: Source,
    *,
    target_retention: float,
    provider: ScoreProvider | None = None,
    criterion: Criterion | None = None,
    config: SolverConfig | None = None,
    max_bins: int = 256,
    n_folds: int = 5,
    seed: int = 0,
    checkpoint: PathLike | None = None,
) -> BinCountResult:
    """Find the minimum `n_bins` whose mean held-out retention reaches `target_retention`.

    The search doubles `n_bins` and then bisects, which assumes that retention increases with
    `n_bins`. Retention is the profiled retention for a profiled criterion, the arithmetic mean
    retention for `NormalizedTrace`, and the geometric mean retention otherwise.

    Args:
        source: The data, as in `fit_quantizer`. An `IntegrationSource` is not split into folds.
        target_retention: The retention to reach, strictly between 0 and 1.
        provider: The map from observations to scores, as in `fit_quantizer`.
        criterion: The objective of each fit. Defaults to `DOptimality()`.
        config: The solver of each fit. Defaults to that of `fit_quantizer` for `criterion`.
        max_bins: The maximum `n_bins` to evaluate.
        n_folds: The number of cross-validation folds, from 2 to 1000. Each row is held out once,
            and each `n_bins` is fitted `n_folds` times.
        seed: The seed of the assignment of rows to folds. Copies of a row share a fold, unless
            there are more than `sqrt(N)` of them, as for a value of a discrete score.
        checkpoint: The path of a JSON file that stores the metrics of each completed fold. A call
            with the same data and settings resumes from it. Folds are fitted again if a custom
            criterion, an optimizer or a schedule now computes something else.

    Returns:
        The selected `n_bins`, its quantizer fitted on all rows, and the table of evaluations.

    Raises:
        ContractError: If an argument or the data is invalid, or if `checkpoint` is corrupt or
            was written with other data or settings.
        RefusalError: If no `n_bins <= max_bins` reaches `target_retention`.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> sample = sq.ScoreSample(np.random.default_rng(0).normal(size=400))
        >>> sq.selection.select_n_bins(
        ...     sample, target_retention=0.72, max_bins=3, config=sq.ScalarDPConfig()
        ... ).n_bins
        3
    """
    if not 0 < target_retention < 1:
        raise ContractError(f"target_retention must be between 0 and 1; got {target_retention!r}.")
    criterion = validate_criterion(criterion, DOptimality())
    max_bins = inputs.validate_n_bins(max_bins)
    validator = CrossValidator(source, provider, n_folds, seed, checkpoint, criterion, (config,))
    max_bins = min(max_bins, validator.n_train_rows)
    rows, selected, n_bins = [], None, min(validator.sample.scores.shape[1] + 1, max_bins)
    # `lower` bins miss the target. `upper` bins reach it, or exceed max_bins or the row count.
    lower, upper = 0, max_bins + 1
    with show_progress("selecting n_bins", "candidates") as advance:
        while lower + 1 < upper:
            try:
                row = _summarize_folds(validator.evaluate_folds(n_bins, n_bins, config))
                is_upper_bound = row["retention"] >= target_retention
                selected = n_bins if is_upper_bound else selected
            except RefusalError as error:
                row, is_upper_bound = {"error": format_error(error)}, False
            except ContractError as error:
                if error.status is not Status.TOO_FEW_ROWS:
                    raise
                row, is_upper_bound = {"error": format_error(error)}, True
            rows.append({"n_bins": n_bins} | row)
            lower, upper = (lower, n_bins) if is_upper_bound else (n_bins, upper)
            n_bins = min(2 * lower, max_bins) if upper > max_bins else (lower + upper) // 2
            advance(1, f"n_bins > {lower}")

    table = pd.DataFrame(rows, columns=["n_bins", *_RESULT_COLUMNS])
    if selected is None:
        table = sort_by_score(table, "retention")
        check_any_scored(table, "retention", "n_bins")
        raise RefusalError(
            f"no n_bins <= {lower} reaches {target_retention=:g}; the maximum retention is "
            f"{table['retention'][0]:.4f}, at n_bins={table['n_bins'][0]}. "
            "Decrease target_retention, increase max_bins, or add rows."
        )
    fit = fit_quantizer(validator.sample, n_bins=selected, criterion=criterion, config=config)
    return BinCountResult(selected, fit.quantizer, table.sort_values("n_bins", ignore_index=True))


def rank_configs(
    source: Source,
    configs: Mapping[str, SolverConfig],
    *,
    n_bins: int,
    provider: ScoreProvider | None = None,
    criterion: Criterion | None = None,
    n_folds: int = 5,
    seed: int = 0,
    checkpoint: PathLike | None = None,
) -> ConfigRanking:
    """Rank solver configs by their mean held-out retention on the same folds.

    Retention is defined as in `select_n_bins`. A config that fails ranks last, with its message in
    the `error` column.

    Args:
        source: The data, as in `fit_quantizer`. An `IntegrationSource` is not split into folds.
        configs: A mapping from name to solver config.
        n_bins: The number of bins of each fit.
        provider: The map from observations to scores, as in `fit_quantizer`.
        criterion: The objective of each fit. Defaults to `DOptimality()`.
        n_folds: The number of cross-validation folds, from 2 to 1000.
        seed: The seed of the assignment of rows to folds. Copies of a row share a fold, unless
            there are more than `sqrt(N)` of them, as for a value of a discrete score.
        checkpoint: The path of a JSON file that stores the metrics of each completed fold. A call
            with the same data and settings resumes from it. Folds are fitted again if a custom
            criterion, an optimizer or a schedule now computes something else.

    Returns:
        The leaderboard, its first row, and the best config's quantizer fitted on all rows.

    Raises:
        ContractError: If an argument or the data is invalid, or if `checkpoint` is corrupt or
            was written with other data or settings.
        RefusalError: If every config fails.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> sample = sq.ScoreSample(np.random.default_rng(0).normal(size=(400, 3)))
        >>> configs = {"seed 0": sq.DExchangeConfig(seed=0), "seed 1": sq.DExchangeConfig(seed=1)}
        >>> ranking = sq.selection.rank_configs(sample, configs, n_bins=6, n_folds=2)
        >>> ranking.leaderboard["retention"].is_monotonic_decreasing
        True
    """
    if not isinstance(configs, Mapping) or not configs:
        raise ArgumentError('configs must map names to configs, as in {"a": SoftVoronoiConfig()}.')
    configs = dict(zip(validate_names(configs), configs.values(), strict=True))
    criterion, n_bins = validate_criterion(criterion, DOptimality()), inputs.validate_n_bins(n_bins)
    settings = configs, n_bins
    validator = CrossValidator(source, provider, n_folds, seed, checkpoint, criterion, settings)
    rows, retentions = [], {}
    with show_progress("ranking", "configs", len(configs)) as advance:
        for name, config in configs.items():
            try:
                fold_metrics = validator.evaluate_folds(name, n_bins, config)
                rows.append({"config": name} | _summarize_folds(fold_metrics))
                retentions[name] = fold_metrics["retention"]
            except ScoreQuantError as error:
                rows.append({"config": name, "error": format_error(error)})
            advance(1, repr(name))

    table = sort_by_score(pd.DataFrame(rows, columns=["config", *_RESULT_COLUMNS]), "retention")
    check_any_scored(table, "retention", "config")
    best, gap = table["config"][0], table["retention"][0] - table["retention"]
    errors = {key: compute_standard_error(retentions[best] - retentions[key]) for key in retentions}
    gap_error = table["config"].map(errors)
    table = table.assign(gap=gap, gap_error=gap_error, within_one_se=gap <= gap_error)
    fit = fit_quantizer(validator.sample, n_bins=n_bins, criterion=criterion, config=configs[best])
    return ConfigRanking(table, get_best_row(table), fit.quantizer)


def _summarize_folds(fold_metrics: pd.DataFrame) -> dict[Any, Any]:
    means = {name: values.mean() for name, values in fold_metrics.items()}
    return means | {"retention_error": compute_standard_error(fold_metrics["retention"])}
