"""Starts a server, loads it, and finds the highest rate of requests that it keeps up."""
