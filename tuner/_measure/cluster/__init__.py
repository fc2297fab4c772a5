"""Measures on Dask workers."""
