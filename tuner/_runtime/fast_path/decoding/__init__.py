"""Runs the calls that transformers' `generate` makes of a model in OpenVINO, while its own loop chooses the tokens."""
