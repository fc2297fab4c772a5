"""Lets the launches that only rank settings share one capture of a built-in model, and so spares them Dynamo."""
