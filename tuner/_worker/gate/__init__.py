"""The accuracy gate: a changed model against the same model in plain fp32, before anything is timed."""
