"""Sweeps, cross-validation and statistical comparisons of runs."""
