"""Runs inside a trial, under any interpreter that has torch. The only package that imports torch."""
