"""Turning a user's table into the numbers that a ready-made model reads."""
