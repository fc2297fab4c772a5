"""Measures a program from outside, by running it to its end."""
