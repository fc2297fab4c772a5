"""The phases of a study: search, race, ablation and confirmation."""
