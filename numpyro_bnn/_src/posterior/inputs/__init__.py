"""A fitted model on new inputs: their checks and warnings, and the sites that they change."""
