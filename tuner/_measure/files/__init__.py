"""Keeps a trial away from the real files. The supervisor runs this, with nothing but the standard library."""
