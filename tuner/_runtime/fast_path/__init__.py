"""The one way in which a model is made faster, for built-ins, factories and `tuner.apply` alike."""
