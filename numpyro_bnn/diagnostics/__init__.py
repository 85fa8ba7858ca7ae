"""Judging a prior and a fit."""

from numpyro_bnn.diagnostics.calibration import Calibration, sbc
from numpyro_bnn.diagnostics.certificate import Certificate, pac_bayes
from numpyro_bnn.diagnostics.correlation import ClassCorrelation, class_correlation
from numpyro_bnn.diagnostics.diagnosis import diagnose
from numpyro_bnn.diagnostics.dimension import Spectrum, contraction, effective_dimension
from numpyro_bnn.diagnostics.export import to_arviz
from numpyro_bnn.diagnostics.information import (
    Information,
    Sensitivity,
    expected_information,
    sensitivity,
)
from numpyro_bnn.diagnostics.limits import limit_check, prior_covariance
from numpyro_bnn.diagnostics.metrics import accuracy, brier, coverage, crps, ece, nll, rmse, scores
from numpyro_bnn.diagnostics.prior import class_dominance, prior_check
from numpyro_bnn.diagnostics.prior_draws import prior_predict
from numpyro_bnn.diagnostics.processes import learned_covariance
from numpyro_bnn.diagnostics.report import Problem, Report
from numpyro_bnn.diagnostics.scaling import scale_prior
from numpyro_bnn.diagnostics.sweep import ScaleSweep, choose_scale, scale_sweep
from numpyro_bnn.diagnostics.tangent import empirical_ntk
from numpyro_bnn.diagnostics.temperature import TemperatureSweep, learn_temperature
from numpyro_bnn.posterior.curve import Curve, mode_connectivity

__all__ = [
    "Calibration",
    "Certificate",
    "ClassCorrelation",
    "Curve",
    "Information",
    "Problem",
    "Report",
    "ScaleSweep",
    "Sensitivity",
    "Spectrum",
    "TemperatureSweep",
    "accuracy",
    "brier",
    "choose_scale",
    "class_correlation",
    "class_dominance",
    "contraction",
    "coverage",
    "crps",
    "diagnose",
    "ece",
    "effective_dimension",
    "empirical_ntk",
    "expected_information",
    "learn_temperature",
    "learned_covariance",
    "limit_check",
    "mode_connectivity",
    "nll",
    "pac_bayes",
    "prior_check",
    "prior_covariance",
    "prior_predict",
    "rmse",
    "sbc",
    "scale_prior",
    "scale_sweep",
    "scores",
    "sensitivity",
    "to_arviz",
]
