"""Applies the settings to the models of an unedited program."""
