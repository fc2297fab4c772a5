"""Chooses the settings of the next trial."""
