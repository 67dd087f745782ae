"""Checkpoint I/O, weight transfer and format migrations."""
