"""Judging a prior and a fit."""

from numpyro_bnn.diagnostics.diagnosis import diagnose
from numpyro_bnn.diagnostics.export import to_arviz
from numpyro_bnn.diagnostics.report import Problem, Report

__all__ = ["Problem", "Report", "diagnose", "to_arviz"]
