"""Scores of cross-validation in the form that ``az.compare`` takes, for both ArviZ generations."""

from typing import Any

import numpy as np


def elpd_data(
    rows: np.ndarray, held_out: np.ndarray, fitted: np.ndarray, num_samples: int, **scheme: Any
) -> Any:
    """ArviZ's ``ELPDData``.

    Args:
        rows: The numbers of the rows that were scored.
        held_out: Their log predictive densities.
        fitted: Those under a fit that has seen them, which give the effective number of parameters.
        num_samples: The draws of each fit.
        scheme: The fields by which ArviZ 1.x describes K-fold or leave-future-out scores.
    """
    import arviz
    import xarray

    each = xarray.DataArray(held_out, {"row": rows}, "row")
    totals = {
        "elpd": held_out.sum(),
        "se": np.sqrt(len(rows) * held_out.var()),
        "p": np.sum(fitted - held_out),
    }
    rest = {"n_samples": num_samples, "n_data_points": len(rows), "warning": False}
    if arviz.__version__.startswith("0."):  # It knows only the names "loo" and "waic".
        named = {"elpd_loo": totals["elpd"], "se": totals["se"], "p_loo": totals["p"]}
        fields = named | rest | {"loo_i": each, "scale": "log"}
        return arviz.ELPDData(data=list(fields.values()), index=list(fields))
    from arviz_stats.utils import ELPDDataLFO, ELPDDataLOOKFold

    kind = ELPDDataLOOKFold if "n_folds" in scheme else ELPDDataLFO
    return kind(**totals, **rest, **scheme, elpd_i=each, scale="log", good_k=None)
