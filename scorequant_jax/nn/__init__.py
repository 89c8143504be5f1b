"""Trainable bins, as an Equinox layer and as pure functions, and the losses that train them."""

from scorequant_jax.nn.functional import (
    assign_bins,
    extract_bins,
    harden_bins,
    init_bins,
    revive_bins,
)
from scorequant_jax.nn.layer import SoftQuantizer
from scorequant_jax.nn.loss import information_loss, retention_loss
from scorequant_jax.nn.running import RunningMoments

__all__ = [
    "RunningMoments",
    "SoftQuantizer",
    "assign_bins",
    "extract_bins",
    "harden_bins",
    "information_loss",
    "init_bins",
    "retention_loss",
    "revive_bins",
]
