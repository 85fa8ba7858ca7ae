"""Bayesian networks as scikit-learn estimators. Importing this module needs scikit-learn."""

from numpyro_bnn._src.sklearn.estimators import BNNClassifier, BNNRegressor

__all__ = ["BNNClassifier", "BNNRegressor"]
