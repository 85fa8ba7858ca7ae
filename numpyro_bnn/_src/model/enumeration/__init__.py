"""Summing out the discrete sites that a model marks for enumeration."""
