"""Metrics, calibration and per-sample predictions."""
