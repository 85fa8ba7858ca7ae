"""Judging a prior and a fit."""

from numpyro_bnn._src.algorithms.averaging.mode_connectivity import Curve, mode_connectivity
from numpyro_bnn._src.diagnostics.arviz.export import to_arviz
from numpyro_bnn._src.diagnostics.calibration.cross_validation import kfold, leave_future_out
from numpyro_bnn._src.diagnostics.calibration.metrics import (
    accuracy,
    brier,
    coverage,
    crps,
    ece,
    nll,
    rmse,
    scores,
)
from numpyro_bnn._src.diagnostics.calibration.sbc import Calibration, sbc
from numpyro_bnn._src.diagnostics.calibration.survival import concordance, integrated_brier
from numpyro_bnn._src.diagnostics.calibration.temperature import TemperatureSweep, learn_temperature
from numpyro_bnn._src.diagnostics.convergence.diagnose import diagnose
from numpyro_bnn._src.diagnostics.convergence.processes import learned_covariance
from numpyro_bnn._src.diagnostics.generalization.certificate import Certificate, pac_bayes
from numpyro_bnn._src.diagnostics.generalization.columns import (
    ColumnEffect,
    ColumnImportance,
    column_effect,
    column_importance,
)
from numpyro_bnn._src.diagnostics.generalization.dimension import (
    Spectrum,
    contraction,
    effective_dimension,
)
from numpyro_bnn._src.diagnostics.generalization.information import (
    Information,
    Sensitivity,
    expected_information,
    sensitivity,
)
from numpyro_bnn._src.diagnostics.prior.check import class_dominance, prior_check
from numpyro_bnn._src.diagnostics.prior.correlation import ClassCorrelation, class_correlation
from numpyro_bnn._src.diagnostics.prior.draws import prior_predict
from numpyro_bnn._src.diagnostics.prior.limits import limit_check, prior_covariance
from numpyro_bnn._src.diagnostics.prior.scaling import scale_prior
from numpyro_bnn._src.diagnostics.prior.sweep import ScaleSweep, choose_scale, scale_sweep
from numpyro_bnn._src.diagnostics.prior.tangent import empirical_ntk
from numpyro_bnn._src.posterior.report import Problem, Report

__all__ = [
    "Calibration",
    "Certificate",
    "ClassCorrelation",
    "ColumnEffect",
    "ColumnImportance",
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
    "column_effect",
    "column_importance",
    "concordance",
    "contraction",
    "coverage",
    "crps",
    "diagnose",
    "ece",
    "effective_dimension",
    "empirical_ntk",
    "expected_information",
    "integrated_brier",
    "kfold",
    "learn_temperature",
    "learned_covariance",
    "leave_future_out",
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
