"""The bins of a whole analysis: several channels, systematic effects, and pyhf workspaces."""

from scorequant_jax.analysis.binning import AnalysisBinning
from scorequant_jax.analysis.events import AlternativeSample, ShiftedEvents
from scorequant_jax.analysis.optimization import FixedBins, optimize_binning
from scorequant_jax.analysis.rebinning import RebinResult, rebin_workspace

__all__ = [
    "AlternativeSample",
    "AnalysisBinning",
    "FixedBins",
    "RebinResult",
    "ShiftedEvents",
    "optimize_binning",
    "rebin_workspace",
]
