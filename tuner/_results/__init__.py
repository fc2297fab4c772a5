"""What a study finds, as plain data."""
