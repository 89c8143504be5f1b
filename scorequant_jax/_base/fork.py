"""Detection of a forked child process, which inherits JAX's runtime without its threads."""

import os
import sys

from scorequant_jax._base.errors import RefusalError

_has_inherited_runtime = False


def register_fork_handler() -> None:
    """Start detecting forks. This does not import JAX."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_record_fork)


def check_not_forked() -> None:
    """Raise `RefusalError` if this process was forked after JAX started, as JAX would deadlock."""
    if _has_inherited_runtime:
        raise RefusalError(
            "this process was forked after JAX started, so JAX would deadlock in it. Start worker "
            'processes with the "spawn" method: multiprocessing.get_context("spawn").'
        )


def _record_fork() -> None:
    global _has_inherited_runtime
    # JAX's public functions would start the runtime, or take a lock that the child cannot release.
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    _has_inherited_runtime = bool(backends)
