"""Keeps a trial away from the real files and from other programs.

`policy.py`, `scratch.py`, `waiting.py` and `wording.py` run in the controller. The supervisor runs the rest, with
nothing but the standard library.
"""
