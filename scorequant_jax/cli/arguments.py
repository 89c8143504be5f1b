"""The argument parser. It imports neither JAX nor NumPy, so that `--help` returns quickly."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from scorequant_jax import __version__

# Option values, mapped to the names of the public classes that they select.
CRITERIA = {
    "d": "DOptimality",
    "profiled": "ProfiledDOptimality",
    "trace": "NormalizedTrace",
    "a": "AOptimality",
    "e": "EOptimality",
}
SOLVERS = {
    "exchange": "DExchangeConfig",
    "lloyd": "MahalanobisLloydConfig",
    "kmeans": "KMeansConfig",
    "soft": "SoftVoronoiConfig",
    "scalar": "ScalarDPConfig",
}
_TABLE_HELP = (
    "CSV, Parquet, Feather, .npy or .npz files, FILE.root:TREE, or a directory of Parquet files: "
    "a row per event, a column per parameter"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See --help\n")


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. `commands.<command>.run_<command>` takes the other parsed options."""
    parser = _Parser(
        prog="scorequant-jax",
        description="Find the bins that keep the most Fisher information.",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary, add_options in (
        ("fit", "fit a quantizer to a score table, and save it", _add_fit_options),
        ("predict", "assign each row of a table to a saved quantizer's bin", _add_predict_options),
        ("report", "report the information that a saved quantizer retains", _add_report_options),
        ("export", "write a saved quantizer as a C++ header", _add_export_options),
        ("partition", "label the rows of a table without a quantizer", _add_partition_options),
        ("search", "find the best HDBSCAN clustering of embeddings", _add_search_options),
        ("rebin", "merge the fine bins of a pyhf workspace", _add_rebin_options),
        ("demo", "bin a simulated peak on a background", lambda add: None),
    ):
        add_options(commands.add_parser(name, help=summary, description=summary).add_argument)
    return parser


def _add_fit_options(add: Any) -> None:
    _add_solver_options(add, list(CRITERIA), list(SOLVERS))
    add("--out", type=Path, required=True, metavar="RULE", help="the quantizer to write (*.sqz)")
    add(
        "--validation",
        type=Path,
        action="append",
        metavar="TABLE",
        help="held-out events (repeatable)",
    )
    _add_stream_option(add)
    add("--routing", type=_parse_names, metavar="A,B", help="bin on these columns, not the scores")
    add("--mc-uncertainty", action="store_true", help="include the Monte Carlo uncertainty")
    add("--min-weight", type=float, default=0.0, metavar="W", help="the minimum weight per bin")
    add("--min-effective-count", type=float, default=0.0, metavar="N", help="the minimum per bin")


def _add_partition_options(add: Any) -> None:
    _add_solver_options(add, ["d", "profiled"], ["exchange", "lloyd"])
    add("--out", type=Path, metavar="FILE", help="write each row's label to this file")


def _add_solver_options(add: Any, criteria: list[str], solvers: list[str]) -> None:
    add("tables", type=Path, nargs="+", metavar="TABLE", help=_TABLE_HELP)
    add("--bins", type=int, required=True, metavar="K", help="the number of bins")
    add("--columns", type=_parse_names, metavar="A,B", help="the score columns (default: all)")
    add("--weights", metavar="COLUMN", help="the column of event weights")
    add("--interest", type=_parse_names, metavar="A,B", help="profile out every other parameter")
    add("--criterion", type=str.lower, choices=criteria, help="default: d, unless implied")
    add("--solver", type=str.lower, choices=solvers, help="default: depends on the criterion")
    add("--prior", type=_parse_sigmas, metavar="A=SIGMA,B=SIGMA", help="Gaussian priors")
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--restarts", type=int, metavar="N", help="keep the best of N restarts")
    add("--plot", type=Path, metavar="FILE", help="plot a summary as .png, .pdf or .svg")
    add("--json", action="store_true", dest="as_json", help="print the report as JSON")


def _add_predict_options(add: Any) -> None:
    _add_quantizer_options(add)
    add("--out", type=Path, metavar="FILE", help="write the labels to this file, not to stdout")


def _add_report_options(add: Any) -> None:
    _add_quantizer_options(add)
    _add_stream_option(add)


def _add_stream_option(add: Any) -> None:
    summary = "read the table in chunks (default: if it has over 33 million numbers)"
    add("--stream", action=argparse.BooleanOptionalAction, help=summary)


def _add_export_options(add: Any) -> None:
    add("quantizer_path", type=Path, metavar="rule", help="a saved quantizer or analysis binning")
    add("--out", type=Path, required=True, metavar="FILE", help="the header to write (*.h)")
    add("--function-name", default="predict_bin", metavar="NAME", help="(default: predict_bin)")


def _add_quantizer_options(add: Any) -> None:
    add("quantizer_path", type=Path, metavar="rule", help="a saved quantizer, as from `fit`")
    add("tables", type=Path, nargs="+", metavar="TABLE", help=_TABLE_HELP)
    add("--columns", type=_parse_names, metavar="A,B", help="the scores, in the quantizer's order")
    add("--weights", metavar="COLUMN", help="the event weights; rows of weight 0 are not validated")
    add("--json", action="store_true", dest="as_json", help="print the result as JSON")


def _add_search_options(add: Any) -> None:
    add("tables", type=Path, nargs="+", metavar="TABLE", help="one or more candidates each")
    add("--labels", metavar="NAME", help="the column, array or file of ground-truth classes")
    add("--columns", type=_parse_names, metavar="A,B", help="the columns to cluster (default: all)")
    add("--dimensions", type=_parse_ints, metavar="D,E", help="the dimensions to reduce to")
    add("--reducer", type=_parse_names, metavar="A,B", help="pca, umap or both (default: pca)")
    add("--size-selection", choices=["one_se", "plateau"], default="one_se", help="the size rule")
    add("--sizes", type=_parse_ints, dest="min_cluster_sizes", metavar="M,N", help="the size grid")
    add("--min-samples", type=int, default=5, metavar="N", help="for HDBSCAN (default: 5)")
    add("--subsamples", type=int, default=5, dest="n_subsamples", metavar="N", help="(default: 5)")
    add("--minmax", action="store_true", dest="use_minmax", help="rank min-max scaled metrics")
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--checkpoint", type=Path, metavar="FILE", help="save finished trials, and resume them")
    add("--out", type=Path, metavar="FILE", help="write each row's cluster to this file")
    add("--save", type=Path, metavar="FILE", help="save the result, to label new rows")
    add("--plot", type=Path, metavar="FILE", help="plot the curves and heatmap to this file")
    add("--json", action="store_true", dest="as_json", help="print the leaderboard as JSON")


def _add_rebin_options(add: Any) -> None:
    add("workspace", type=Path, help="a pyhf workspace, as JSON")
    add(
        "--bins",
        type=_parse_bin_counts,
        required=True,
        dest="n_bins",
        metavar="K",
        help="the number of bins per channel, or a list such as sr=8,cr=3,vr=keep",
    )
    add("--out", type=Path, required=True, metavar="FILE", help="the workspace to write (*.json)")
    add("--interest", metavar="NAME", help="the parameter of interest (default: the measurement's)")
    add("--measurement", metavar="NAME", help="the measurement to optimize (default: the first)")
    add("--min-yield", type=float, default=0.0, metavar="B", help="the minimum background per bin")
    add("--min-effective-count", type=float, default=0.0, metavar="N", help="of that background")
    add("--json", action="store_true", dest="as_json", help="print the result as JSON")


def _parse_bin_counts(text: str) -> int | dict[str, int | None]:
    try:
        if "=" not in text:
            return int(text)
        pairs = [map(str.strip, item.rsplit("=", 1)) for item in _parse_names(text)]
        return {name: None if count == "keep" else int(count) for name, count in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a count or a list such as a=8,b=3"
        ) from None


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_ints(text: str) -> list[int]:
    try:
        return [int(item) for item in _parse_names(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 5,10,20") from None


def _parse_sigmas(text: str) -> list[tuple[str, float]]:
    try:
        pairs = [item.rsplit("=", 1) for item in _parse_names(text)]
        return [(name.strip(), float(sigma)) for name, sigma in pairs]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as a=0.1,b=2") from None
