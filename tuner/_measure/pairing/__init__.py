"""The one loop that measures a trial beside its reference, so that the machine's drift cancels."""
