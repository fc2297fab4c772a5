"""Runs inside an unedited program: applies the settings of its models and, in a trial, counts and checks its work."""
