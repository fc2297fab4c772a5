"""Ways to measure a trial beside its reference, so that the machine's drift cancels."""
