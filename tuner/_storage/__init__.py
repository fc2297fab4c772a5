"""Keeps studies in Optuna's storage, and their files on disk."""
