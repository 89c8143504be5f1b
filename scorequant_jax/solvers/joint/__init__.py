"""Bins that serve several samples at once: the channels of an analysis, or reference points.

The rows are compressed into a few thousand leaves, so training runs in NumPy and compiles nothing.
"""
