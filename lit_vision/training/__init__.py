"""Trainer construction, the run directory, distributed setup, hardware, loggers and signals."""
