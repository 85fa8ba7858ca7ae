"""What both estimators share: scikit-learn's conventions for data, weights and randomness."""

import warnings
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, _safe_indexing, check_random_state
from sklearn.utils.validation import (
    _check_sample_weight,
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from numpyro_bnn._src.fit.fit import fit
from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.models.networks.base import read_weights
from numpyro_bnn._src.models.tables.columns import Ignored
from numpyro_bnn._src.models.tables.encoding import Encoding
from numpyro_bnn._src.models.tables.table import as_array
from numpyro_bnn._src.posterior import Posterior, Prediction
from numpyro_bnn._src.types import Model

_MOST_REPEATS = 5  # On average. Whole weights up to this are taken as copies of their rows.


class BNNEstimator(BaseEstimator):
    """Fits the ready-made model that a subclass builds."""

    method: Any
    random_state: Any
    verbose: bool
    posterior_: Posterior

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def _model(self, x: Any, y: np.ndarray) -> Model:
        raise NotImplementedError

    def _inputs(self, x: Any, reset: bool) -> Any:
        """A frame as it is, in the columns' order of the fit, and anything else as a matrix."""
        if not frames.is_frame(x):
            x = as_array("X", x) if np.ma.is_masked(x) else x
            # A list of text and numbers would else become all text.
            dtype = object if isinstance(x, list | tuple) else None
            x = check_array(x, "csr", dtype=dtype, ensure_all_finite=False, estimator=self)
        elif not reset and hasattr(self, "feature_names_in_"):
            names = tuple(self.feature_names_in_)
            if sorted(map(str, frames.columns_of(x) or ())) == sorted(names):
                x = frames.with_columns("X", x, names)
        return validate_data(self, x, reset=reset, skip_check_array=True)

    def _fit(self, x: Any, y: np.ndarray, sample_weight: Any) -> None:
        """Fits the rows in sorted order, so that their own order cannot change the result."""
        check_consistent_length(x, y)
        weights = _check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)
        read_weights(weights)
        with warnings.catch_warnings(action="ignore"):  # Building the model gives them again.
            encoding = Encoding.of_inputs(x)
            features = encoding.read(x)
        # Copies of a column of names would look like categories.
        are_copies = np.all(weights == np.round(weights)) and weights.mean() <= _MOST_REPEATS
        are_copies &= Ignored() not in encoding.kinds or weights.max() == 1
        rows = np.repeat(np.arange(len(y)), (weights if are_copies else weights > 0).astype(int))
        targets = np.unique(y, return_inverse=True)[1].reshape(len(y), -1)
        keys = [targets, features] if are_copies else [weights, targets, features]
        self.rows_ = rows = rows[np.lexsort(np.column_stack(keys)[rows].T)]
        x, y = _safe_indexing(x, rows), y[rows]
        seeds = check_random_state(self.random_state).randint(2**31 - 1, size=2)
        self.posterior_ = fit(
            self._model(x, y),
            jax.random.key(seeds[0]),
            *(x, y) if are_copies else (x, y, weights[rows]),
            method=self.method,
            progress_bar=bool(self.verbose),
        )
        self._seed = int(seeds[1])

    def predict_distribution(self, X: Any) -> Prediction:
        """Computes the whole predictive distribution.

        Args:
            X: The inputs, with the columns of the fit.

        Returns:
            The `Prediction`, for its quantiles, its densities and `diagnostics.scores`.
        """
        check_is_fitted(self, "posterior_")
        return self.posterior_.predict(jax.random.key(self._seed), self._inputs(X, reset=False))
