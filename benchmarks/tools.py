"""Certificates against `scorequant`, and the run time of imports and CLI commands."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import (
    PACKAGE,
    REFERENCE,
    format_time_ratios,
    import_library,
    print_header,
    print_row,
    run_in_subprocess,
    select_cases,
    time_call,
)
from tables import make_gaussian, make_heavy_tailed, make_weighted

CASES = {
    "Gaussian 14 x 2, K=3": (make_gaussian, 14, 2, 3),
    "weighted 20 x 3, K=5": (make_weighted, 20, 3, 5),
    "Gaussian 24 x 3, K=4": (make_gaussian, 24, 3, 4),
    "Student t 32 x 2, K=4": (make_heavy_tailed, 32, 2, 4),
    "Gaussian 32 x 2, K=4": (make_gaussian, 32, 2, 4),
}


def time_certificate(name, case):
    """Print the JSON metrics of library `name` on `case`."""
    make_table, n_rows, n_columns, n_bins = CASES[case]
    sq, (scores, weights) = import_library(name), make_table(n_rows, n_columns, seed=3)
    certify = (
        sq if name == PACKAGE else importlib.import_module(f"{REFERENCE}.certify")
    ).certify_partition
    certificate, metrics = time_call(lambda: certify(scores, weights=weights, n_bins=n_bins))
    _, first_rows, inverse = np.unique(certificate.labels, return_index=True, return_inverse=True)
    labels = first_rows[inverse].tolist()  # canonical: each bin is labeled by its first row
    print(json.dumps(metrics | {"status": certificate.status, "labels": labels}))


def print_certificates():
    """Print both libraries' results on each case."""
    print_header("certificate | warm, ms | warm | first call, s | first call | the same optimum")
    for case in select_cases(CASES):
        measured, reference = (
            run_in_subprocess(__file__, name, case) for name in (PACKAGE, REFERENCE)
        )
        is_same = (
            measured["labels"] == reference["labels"]
            and measured["status"] == reference["status"] == "optimal"
        )
        print_row(case, *format_time_ratios(measured, reference), "yes" if is_same else "no")


def _time_process(*arguments, **options):
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - start_time


def print_commands():
    """Print process run times: once with an empty compilation cache, then the minimum of 3."""
    print_header("process | first, s | repeated, s")
    with tempfile.TemporaryDirectory() as directory:
        scores, _ = make_gaussian(1_000_000, 3)
        np.savetxt(Path(directory, "small.csv"), scores[:10_000], delimiter=",", header="a,b,c")
        np.save(Path(directory, "large.npy"), scores)
        options = {"cwd": directory, "env": os.environ | {"JAX_COMPILATION_CACHE_DIR": directory}}
        imports = {
            f"from {name} import fit_quantizer": ("-c", f"from {name} import fit_quantizer")
            for name in (PACKAGE, REFERENCE)
        }
        runs = [
            "--help",
            "fit small.csv --bins 8 --out quantizer.sqz",
            "predict quantizer.sqz small.csv",
            "report quantizer.sqz small.csv",
            "partition large.npy --bins 8",
            "predict quantizer.sqz large.npy --out labels.csv",
        ]
        for name, arguments in (
            imports | {run: ("-m", PACKAGE, *run.split()) for run in runs}
        ).items():
            first, *repeated = (_time_process(*arguments, **options) for _ in range(4))
            print_row(f"`{name}`", f"{first:.2f}", f"{min(repeated):.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        time_certificate(*sys.argv[1:])
    else:
        print_certificates()
        print_commands()
