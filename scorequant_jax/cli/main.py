"""The entry point, which runs a command and prints any error as one line."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import scorequant_jax as sq
from scorequant_jax.cli.arguments import SOLVERS, build_parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv[1:]`), and return the exit code."""
    options = vars(build_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a column name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        output = _run_command(**options)
        sys.stdout.writelines([output] if isinstance(output, str) else output)
        print(flush=True)
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT
    except BrokenPipeError:  # as after `| head`. Redirect stdout, which Python flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE
    except (sq.ScoreQuantError, OSError, MemoryError) as error:
        message = str(error) or "out of memory"
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        for solver, config_name in SOLVERS.items():
            message = message.replace(config_name, f"--solver {solver}")
        print("scorequant-jax: error:", *message.splitlines(), file=sys.stderr)
        return 1
    return 0


def _run_command(command: str, **options: Any) -> str | Iterable[str]:
    module = importlib.import_module(f"scorequant_jax.cli.commands.{command}")
    # The printed report already includes these warnings.
    with warnings.catch_warnings(action="ignore", category=sq.ScoreQuantWarning):
        return getattr(module, f"run_{command}")(**options)
