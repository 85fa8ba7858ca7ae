"""`Prediction`: the Bayesian model average at one site."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.special import entr, logsumexp

from numpyro_bnn.core.data_checks import check_integers, non_finite_error
from numpyro_bnn.core.encoding import EncodedModel
from numpyro_bnn.core.families import BERNOULLI, CATEGORICAL
from numpyro_bnn.core.joint import LatentNormal
from numpyro_bnn.core.options import as_key, check_count, check_fraction
from numpyro_bnn.core.sites import Site
from numpyro_bnn.core.types import Model
from numpyro_bnn.posterior import mixture

_NO_DRAWS = "A probit prediction has no draws to disagree. Use `logit_variance`, or `probit=False`."


class Prediction:
    """The equal mixture of a site's distributions over posterior draws.

    `Posterior.predict` makes it. Every array is a NumPy array with the rows first. For a
    Categorical site, `mean`, `std` and `epistemic_std` describe the one-hot vector.
    """

    def __init__(self, stacked: Any, site: Site, model: Model) -> None:
        self._stacked, self._site = stacked, site
        self._encoder = model if isinstance(model, EncodedModel) else None

    def __repr__(self) -> str:
        family = type(self._stacked).__name__
        return f"Prediction({self.site!r}, {family}, shape {self.shape}, {self.num_samples} draws)"

    @property
    def site(self) -> str:
        """The name of the predicted site."""
        return self._site.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the site's value."""
        return self._site.shape

    @property
    def num_samples(self) -> int:
        """The number of posterior draws in the mixture."""
        return len(jax.tree.leaves(self._stacked)[0])

    @property
    def _is_finite(self) -> bool:
        return all(np.isfinite(x).all() for x in jax.tree.leaves(self._stacked))

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(mixture.moments(self._stacked, self.shape))

    @property
    def means(self) -> np.ndarray:
        """The mean under each posterior draw, draws first: the functions that are averaged."""
        return self._moments[0]

    @property
    def mean(self) -> np.ndarray:
        """The predictive mean."""
        return _average(self.means)

    @property
    def epistemic_std(self) -> np.ndarray:
        """The standard deviation of the mean over the posterior: what more data would remove."""
        within = self._stacked.latent_scale if isinstance(self._stacked, LatentNormal) else 0
        return np.sqrt(_average((self.means - self.mean) ** 2 + np.asarray(within) ** 2))

    @property
    def std(self) -> np.ndarray:
        """The predictive standard deviation, noise included."""
        return np.sqrt(_average((self.means - self.mean) ** 2) + _average(self._moments[1]))

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of the central predictive interval of mass ``level``."""
        check_fraction("level", level)
        if isinstance(self._stacked, CATEGORICAL):
            raise ValueError(
                f"Site {self.site!r} holds classes, which have no interval: use `probs`."
            )
        levels = np.array([1 - level, 1 + level]) / 2
        lower, upper = np.asarray(mixture.quantiles(self._stacked, self.shape, levels))
        return lower, upper

    def epistemic_interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """As `interval`, but for the mean, and so without the noise."""
        check_fraction("level", level)
        levels, stacked = np.array([1 - level, 1 + level]) / 2, self._stacked
        if isinstance(stacked, LatentNormal) and np.any(stacked.latent_scale):
            functions = dist.Normal(stacked.loc, stacked.latent_scale, validate_args=False)
            lower, upper = np.asarray(mixture.quantiles(functions, self.shape, levels))
        else:
            lower, upper = np.quantile(self.means, levels, axis=0)
        return lower, upper

    def encode(self, y: Any) -> np.ndarray:
        """Checks observed values, and returns them as the site takes them: classes as indices."""
        value = np.asarray(self._encoder.encode_targets(y) if self._encoder else y)
        if value.shape != self.shape:
            raise ValueError(
                f"`y` has shape {value.shape}, but the prediction of site {self.site!r} has shape "
                f"{self.shape}. Pass one value for each predicted one."
            )
        if value.dtype.kind not in "biuf":
            raise ValueError(f"`y` must be numeric, got dtype {value.dtype}.")
        if not np.isfinite(value).all():
            raise non_finite_error("y", value)
        if self._site.integers:
            check_integers("`y`", value, self.site, self._site.integers)
        return value.astype(int) if self.is_classification else value

    def log_prob(self, y: Any) -> np.ndarray:
        """The mixture's log density of each row of ``y``, jointly over a row's outputs."""
        if self._site.kind == "deterministic":
            raise ValueError(f"Site {self.site!r} is deterministic, and so has no density.")
        each = np.asarray(mixture.log_probs(self._stacked, self.encode(y)[None]))
        each = each.sum(axis=tuple(range(2, each.ndim)))
        return logsumexp(each, axis=0) - np.log(len(each), dtype=each.dtype)

    def sample(self, rng_key: jax.Array, num_samples: int | None = None) -> np.ndarray:
        """Draws of the site, draws first and in the user's labels; by default one per component."""
        count = self.num_samples if num_samples is None else num_samples
        check_count("num_samples", count)
        rng_key, repeats = as_key(rng_key), -(-count // self.num_samples)
        draws = np.asarray(mixture.sample(self._stacked, self.shape, rng_key, int(repeats)))
        if count < len(draws):
            rng = np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))
            draws = draws[np.sort(rng.choice(len(draws), count, replace=False))]
        return self.classes[draws] if self.is_classification else draws

    @property
    def is_classification(self) -> bool:
        """Whether the site is Categorical or Bernoulli."""
        return isinstance(self._stacked, CATEGORICAL + BERNOULLI)

    @cached_property
    def _class_probs(self) -> np.ndarray:
        if not self.is_classification:
            raise ValueError(
                f"Site {self.site!r} is {type(self._stacked).__name__}, which has no classes: "
                "use `mean`, `std` and `interval`."
            )
        return np.exp(np.asarray(mixture.class_log_probs(self._stacked, self.shape)))

    @property
    def probs(self) -> np.ndarray:
        """Class probabilities, on a last axis in the order of `classes`."""
        return _average(self._class_probs)

    @property
    def classes(self) -> np.ndarray:
        """The label of each class."""
        count = self._class_probs.shape[-1]
        labels = self._encoder.classes if self._encoder else None
        return np.arange(count) if labels is None else np.asarray(labels)

    @property
    def labels(self) -> np.ndarray:
        """The most probable label."""
        return self.classes[self.probs.argmax(axis=-1)]

    @property
    def entropy(self) -> np.ndarray:
        """The entropy of `probs`, in nats."""
        return entr(self.probs).sum(axis=-1)

    @property
    def mutual_information(self) -> np.ndarray:
        """The part of `entropy` that comes from disagreement between the draws."""
        return np.maximum(self.entropy - _average(entr(self._class_probs).sum(axis=-1)), 0)


class ProbitPrediction(Prediction):
    """Class probabilities from each logit's mean over ``sqrt(1 + pi variance / 8)``.

    Attributes:
        logit_mean: Under the linearised model. An ensemble's has a first axis of members.
        logit_variance: Likewise.
    """

    def __init__(self, means: np.ndarray, variances: np.ndarray, site: Site, model: Model) -> None:
        family = dist.BernoulliLogits if site.family in BERNOULLI else dist.CategoricalLogits
        logits = means / np.sqrt(1 + np.pi / 8 * variances)
        like = jax.tree.structure(jax.eval_shape(family, logits[0]))
        super().__init__(jax.tree.unflatten(like, [logits]), site, model)
        self.logit_mean, self.logit_variance = (
            x[0] if len(x) == 1 else x for x in (means, variances)
        )

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.mean * (1 - self.mean))

    @property
    def epistemic_std(self) -> np.ndarray:
        raise ValueError(_NO_DRAWS)

    @property
    def mutual_information(self) -> np.ndarray:
        raise ValueError(_NO_DRAWS)


def _average(values: np.ndarray) -> np.ndarray:
    """The mean over draws. NumPy sums along a first axis naively, which float32 cannot bear."""
    return values.mean(axis=0, dtype=np.float64).astype(values.dtype)
