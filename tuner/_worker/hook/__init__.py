"""Runs inside an unedited program in a trial, and counts and checks its work."""
