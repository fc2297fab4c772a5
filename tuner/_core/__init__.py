"""What every layer shares. It runs under the trial's interpreter too, so it needs only the standard library."""
