"""Watches the baseline run, and replays a sample of its calls under other settings."""
