"""Gauss-Newton curvature, and the Laplace approximation that is built on it."""
