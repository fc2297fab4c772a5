"""Starts, checks, times and stops trial processes, here or on Dask workers."""
