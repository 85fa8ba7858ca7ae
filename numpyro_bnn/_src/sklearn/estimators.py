"""`BNNRegressor` and `BNNClassifier`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from numpyro_bnn._src.algorithms.method import Method
from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.models.networks.classification import classification
from numpyro_bnn._src.models.networks.families import Family, check_support
from numpyro_bnn._src.models.networks.regression import Noise, regression
from numpyro_bnn._src.models.tables.labels import read_labels
from numpyro_bnn._src.models.tables.table import as_array
from numpyro_bnn._src.nn.arguments import Activation
from numpyro_bnn._src.nn.prior_keys import PriorLike
from numpyro_bnn._src.sklearn.base import BNNEstimator
from numpyro_bnn._src.types import Model


class BNNRegressor(RegressorMixin, BNNEstimator):
    """`models.regression` and `fit` as a scikit-learn regressor.

    It takes a table as it is, so it needs no imputer, encoder or scaler before it.

    Args:
        family: The distribution of a target, as for `models.regression`.
        hidden: The hidden layers of a plain network. By default the network is hierarchical.
        activation: The activation of a plain network.
        prior: The prior of a plain network.
        noise: The form of the noise, as for `models.regression`.
        method: A method from `methods`. By default `fit` chooses one.
        random_state: An integer or a ``RandomState`` that decides the fit, by default NumPy's own.
        verbose: Whether to show a progress bar, by default not.

    Attributes:
        posterior_: The `Posterior`, for `diagnose`, `to_arviz` and `save`.
        rows_: The row of ``X`` that each of the posterior's rows is. They are fitted sorted.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if the inputs were a table whose names are all text.

    Examples:
        >>> import numpy as np
        >>> from numpyro_bnn import methods
        >>> from numpyro_bnn.sklearn import BNNRegressor
        >>> x = np.linspace(0, 10, 40)[:, None]
        >>> y = 100 + 3 * x[:, 0] + np.sin(40 * x[:, 0])
        >>> line = BNNRegressor(hidden=(), noise="constant", method=methods.laplace())
        >>> mean, std = line.fit(x, y).predict([[5.0]], return_std=True)
        >>> round(mean[0]), round(std[0])
        (115, 1)
    """

    def __init__(
        self,
        *,
        family: Family = "normal",
        hidden: Sequence[int] | None = None,
        activation: Activation = "silu",
        prior: PriorLike = None,
        noise: Noise | None = None,
        method: Method | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.family, self.hidden, self.activation, self.prior = family, hidden, activation, prior
        self.noise, self.method = noise, method
        self.random_state, self.verbose = random_state, verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.family != "normal"
        return tags

    def _model(self, x: Any, y: np.ndarray) -> Model:
        names = "family", "hidden", "activation", "prior", "noise"
        return regression(x, y, **{name: getattr(self, name) for name in names})

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Builds the model and fits its posterior.

        Args:
            X: The inputs: an array, or a table of numbers, categories and dates, with any gaps.
            y: The targets, of shape (rows,) or (rows, outputs).
            sample_weight: How many times each row counts, by default once. Their sum is the amount
                of data, so larger weights give a narrower posterior.

        Returns:
            The estimator.
        """
        y = validate_data(self, y=y, multi_output=True, y_numeric=True)
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        check_support(self.family, y.reshape(len(y), -1))  # Before the rows are sorted.
        self._fit(self._inputs(X, reset=True), y, sample_weight)
        self._target_shape = y.shape[1:]
        return self

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), *self._target_shape).astype(np.float64)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Computes the predictive mean.

        Args:
            X: The inputs, with the columns of the fit.
            return_std: Whether to return the predictive standard deviation too, noise included.

        Returns:
            The mean of each row, or a pair of it and the standard deviation.
        """
        prediction = self.predict_distribution(X)
        mean = self._shaped(prediction.mean)
        return (mean, self._shaped(prediction.std)) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Computes central predictive intervals, which include the noise.

        Args:
            X: The inputs, with the columns of the fit.
            level: The probability that an interval holds. The default is 0.9.

        Returns:
            The lower and the upper end of each row's interval, on a last axis.
        """
        return np.stack([self._shaped(x) for x in self.predict_distribution(X).interval(level)], -1)


class BNNClassifier(ClassifierMixin, BNNEstimator):
    """`models.classification` and `fit` as a scikit-learn classifier.

    It takes a table as it is, so it needs no imputer, encoder or scaler before it.

    Args:
        hidden: The hidden layers of a plain network. By default the network is hierarchical.
        activation: The activation of a plain network.
        prior: The prior of a plain network.
        method: A method from `methods`. By default `fit` chooses one.
        random_state: An integer or a ``RandomState`` that decides the fit, by default NumPy's own.
        verbose: Whether to show a progress bar, by default not.

    Attributes:
        posterior_: The `Posterior`, for `diagnose`, `to_arviz` and `save`.
        rows_: The row of ``X`` that each of the posterior's rows is. They are fitted sorted.
        classes_: The sorted labels.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if the inputs were a table whose names are all text.
    """

    def __init__(
        self,
        *,
        hidden: Sequence[int] | None = None,
        activation: Activation = "silu",
        prior: PriorLike = None,
        method: Method | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.hidden, self.activation, self.prior, self.method = hidden, activation, prior, method
        self.random_state, self.verbose = random_state, verbose

    def _model(self, x: Any, y: np.ndarray) -> Model:
        return classification(
            x, y, hidden=self.hidden, activation=self.activation, prior=self.prior
        )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Builds the model and fits its posterior.

        Args:
            X: The inputs: an array, or a table of numbers, categories and dates, with any gaps.
            y: One label for each row.
            sample_weight: How many times each row counts, as for `BNNRegressor`.

        Returns:
            The estimator.
        """
        if frames.is_series(y) or isinstance(y, list):
            y = as_array("y", y)
        if isinstance(y, np.ndarray) and y.dtype == object and any(isinstance(x, str) for x in y):
            read_labels(y)  # It names a missing one.
        y = column_or_1d(validate_data(self, y=y))
        check_classification_targets(y)
        self._fit(self._inputs(X, reset=True), y, sample_weight)
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Computes the probability of each class, averaged over the posterior.

        Args:
            X: The inputs, with the columns of the fit.

        Returns:
            An array by row and class, in the order of ``classes_``.
        """
        prediction = self.predict_distribution(X)
        probs = np.zeros((*prediction.shape, len(self.classes_)))  # Weights may leave a class out.
        probs[:, np.searchsorted(self.classes_, prediction.classes)] = prediction.probs
        return probs / probs.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Computes the most probable class.

        Args:
            X: The inputs, with the columns of the fit.

        Returns:
            The label of each row.
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
