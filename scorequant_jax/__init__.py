"""Binning that maximizes retained Fisher information, in JAX."""

import lazy_loader

from scorequant_jax._base.fork import register_fork_handler as _register_fork_handler

__version__ = "0.1.0"

# `__init__.pyi` lists the public names. Each is imported on first access, so `--help` does not
# import JAX, and a fit does not import pandas, matplotlib or scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_register_fork_handler()
