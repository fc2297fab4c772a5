"""What one watched run of the baseline gives: a diagnosis, and forks on which the model's settings are screened."""
