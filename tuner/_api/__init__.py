"""Sets a study up and runs it, for `tuner.tune` and for the command line alike."""
