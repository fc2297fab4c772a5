"""Measures a program from inside, by ordering it to make steps."""
