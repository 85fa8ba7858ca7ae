"""A model with its data, and the plumbing that every method shares."""
