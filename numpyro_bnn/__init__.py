"""Bayesian deep learning for NumPyro."""
