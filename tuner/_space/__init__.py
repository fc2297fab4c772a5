"""Settings, spaces, and the pure step from settings to a launch plan."""
