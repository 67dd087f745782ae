"""Errors, files, the terminal, and how a setting is declared."""
