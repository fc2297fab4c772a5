"""Carries a launch plan into production: export formats, `tune run` and `tune verify`."""
