"""Parses the command line and prints. The only package that prints or exits."""
