"""Measures an unedited program, through the hook inside it."""
