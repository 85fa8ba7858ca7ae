"""`Prediction`: the Bayesian model average at one site."""

import copy
import math
import warnings
from collections.abc import Callable
from functools import cached_property

import jax
import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from scipy.special import entr, logsumexp

from numpyro_bnn._src.model.arguments import arrays, frames
from numpyro_bnn._src.model.arguments.events import read_events
from numpyro_bnn._src.model.checks.data import check_integers, non_finite_error
from numpyro_bnn._src.model.derived.rescaled import original
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL, has_censored_values, is_circular
from numpyro_bnn._src.model.processes.joint import LatentNormal
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.options import as_key, check_count, check_fraction, check_memory
from numpyro_bnn._src.posterior.evaluation import chunks, mixture, parts
from numpyro_bnn._src.posterior.masks import SiteMask, without_padding
from numpyro_bnn._src.types import Model

_NO_DRAWS = "A probit prediction has no draws to disagree. Use `logit_variance`, or `probit=False`."


class Prediction:
    """The predictive distribution of one site: an equal mixture over posterior draws.

    Get one from `Posterior.predict` or `diagnostics.prior_predict`, and do not construct it
    yourself. For numbers, read `mean`, `std` and `interval`. For classes, read `probs` and
    `labels`. To score it against held-out targets, call `diagnostics.scores`.

    Results are NumPy arrays with the rows on the first axis, unless they have an axis of draws
    before it. For a Categorical site, `mean`, `std` and `epistemic_std` describe the one-hot vector
    of the class. For a censored site, all but `log_prob` describe the value before it is censored.
    For an angle, `mean` is the mean direction, and `std` the spread around it. Results are computed
    in chunks of draws or rows, to limit memory.

    Args:
        stacked: The site's distribution under each draw, as one NumPyro distribution whose
            parameters have a leading axis of draws.
        site: The description of the predicted site, with its name and shape.
        model: The model. A ready-made one translates between the user's labels and class indices.
    """

    _expected = frames.Expected()  # `Posterior.predict` sets it.
    _lacks_events = False  # Whether the targets may be censored, and it is not known which are.

    def __init__(self, stacked: dist.Distribution, site: Site, model: Model) -> None:
        self._stacked, self._site = stacked, site
        model = original(model)
        self._encoder = model if isinstance(model, EncodedModel) else None
        self._mask: SiteMask | None = None  # `Posterior.predict` sets it.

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
        return parts.count_of(self._stacked)

    @property
    def _is_finite(self) -> bool:
        spans = chunks.spans(self.num_samples, parts.width_of(self._stacked, self.shape))
        leaves = jax.tree.leaves(self._stacked)
        return all(np.isfinite(chunks.part_of(x, span)).all() for span in spans for x in leaves)

    def _average(self, fn: Callable[[dist.Distribution], np.ndarray]) -> np.ndarray:
        return parts.average(fn, self._stacked, self.shape)

    @property
    def _is_censored(self) -> bool:
        """Whether some targets are only bounds, which no score but the density can take."""
        return has_censored_values(self._stacked)

    def _with_events(self, event: ArrayLike | None) -> "Prediction":
        """The prediction whose targets are censored on the right where ``event`` is false."""
        if event is None:
            if self._lacks_events:
                raise ValueError(
                    "Some of these times may be censored. Give `predict` the times and the events "
                    "after `x`, or pass `event=` to a score that takes it."
                )
            return self
        if (seen := read_events(self._expected.matched(event))).shape != self.shape:
            raise ValueError(f"`event` has {len(seen)} rows, but the prediction has {self.shape}.")
        if self.is_classification:
            raise ValueError(f"Site {self.site!r} holds classes, and so takes no `event`.")
        censored = copy.copy(self)
        censored._stacked = mixture.with_censoring(self._stacked, ~seen)
        censored._lacks_events = False
        return censored

    @cached_property
    def _is_circular(self) -> bool:
        if isinstance(self._stacked, parts.PLAIN):
            return False
        return is_circular(jax.tree.map(lambda x: chunks.part_of(x, slice(0, 1))[0], self._stacked))

    @cached_property
    def _has_moments(self) -> bool:
        """It warns the first time that it is read, if it is false."""
        if not (is_known := mixture.has_moments(self._stacked)):
            warnings.warn(
                f"The moments of site {self.site!r}, a {type(self._stacked).__name__}, have no "
                f"formula, so they are estimated from {mixture.MOMENT_DRAWS:,} draws. They may be "
                "off by a few percent, or more if its tails are heavy. `sample` gives more draws.",
                stacklevel=2,
            )
        return is_known

    def _moments_of(
        self, part: dist.Distribution, shape: mixture.Shape | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = self.shape if shape is None else shape
        if self._has_moments:
            return parts.precisely(mixture.moments, part, shape)
        return jax.device_get(mixture.moments(part, shape))

    def _means_of(self, part: dist.Distribution) -> np.ndarray:
        return self._moments_of(part)[0]

    def _squared_offsets(self, means: np.ndarray) -> np.ndarray:
        """From the predictive mean. They are infinite where it is."""
        with np.errstate(invalid="ignore", over="ignore"):
            offsets = np.where(np.isinf(self._mean), self._mean, means - self._mean)
            return (mixture.wrapped(offsets) if self._is_circular else offsets) ** 2

    @cached_property
    def means(self) -> np.ndarray:
        """The site's mean under each posterior draw, with the draws on the first axis."""
        stacked, dtype = self._stacked, np.dtype(jax.dtypes.canonicalize_dtype(float))
        loc = np.asarray(stacked.loc) if isinstance(stacked, dist.Normal) else None
        if loc is not None and (loc.shape[1:], loc.dtype) == (self.shape, dtype):
            return np.broadcast_to(loc, loc.shape)  # A view that cannot be written to.
        classes = mixture.num_classes(stacked) if isinstance(stacked, CATEGORICAL) else None
        size = self.num_samples * math.prod(self.shape) * (classes or 1) * dtype.itemsize
        check_memory(
            size + sum(x.nbytes for x in jax.tree.leaves(stacked)),
            f"The prediction together with the means of its {self.num_samples:,} draws",
            "Use `mean` and `epistemic_std`, or predict with a lower `num_samples`.",
        )
        found = parts.by_draws(self._means_of, self._stacked, self.shape)
        return chunks.collect(found, self.num_samples)

    @cached_property
    def _mean(self) -> np.ndarray:
        if not self._is_circular:
            return self._average(self._means_of)
        sine = self._average(lambda part: np.sin(self._means_of(part)))
        return np.arctan2(sine, self._average(lambda part: np.cos(self._means_of(part))))

    @property
    def mean(self) -> np.ndarray:
        """The predictive mean."""
        return self._mean.copy()

    @property
    def epistemic_std(self) -> np.ndarray:
        """The posterior standard deviation of the site's mean, which leaves out the noise."""

        def variance(part: dist.Distribution) -> np.ndarray:
            within = part.latent_scale if isinstance(part, LatentNormal) else np.float32(0)
            return self._squared_offsets(self._means_of(part)) + np.asarray(within) ** 2

        return np.sqrt(self._average(variance))

    @property
    def std(self) -> np.ndarray:
        """The predictive standard deviation, which includes the observation noise."""

        def variance(part: dist.Distribution) -> np.ndarray:
            means, variances = self._moments_of(part)
            return np.where(np.isinf(means), np.inf, self._squared_offsets(means) + variances)

        return np.sqrt(self._average(variance))

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Computes the central predictive interval, which includes the observation noise.

        It is exact for a family with a known distribution function, and else comes from at least
        4,000 draws. Each entry of a vector gets its own interval.

        Args:
            level: The probability that the interval holds. The default is 0.9.

        Returns:
            The lower and the upper end, each with the shape of the site.

        Raises:
            ValueError: The site holds classes that have no order. Use `probs` instead.
        """
        check_fraction("level", level)
        lower, upper = self.quantile(np.array([1 - level, 1 + level]) / 2)
        return lower, upper

    def _cumulative_probs(self) -> np.ndarray:
        is_ordered = self._encoder is not None and self._encoder.is_ordered
        if not is_ordered and not isinstance(self._stacked, dist.OrderedLogistic):
            raise ValueError(
                f"Site {self.site!r} holds classes, which have no interval or quantile: use "
                "`probs`. For classes that have an order, use `models.ordinal`."
            )
        return np.minimum(np.cumsum(self.probs, axis=-1), 1)

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """Computes the least value at which the predictive distribution function reaches ``q``.

        It includes the observation noise, and is exact where `interval` is.

        Args:
            q: A probability strictly between 0 and 1, or an array of them.

        Returns:
            An array whose axes are those of ``q`` and then those of the site. Ordered classes are
            given by their labels.
        """
        levels = np.asarray(q, float)
        if not levels.size or not np.all((levels > 0) & (levels < 1)):
            raise ValueError(f"`q` must lie strictly between 0 and 1, got {q!r}.")
        if isinstance(self._stacked, CATEGORICAL):
            cumulative = self._cumulative_probs()[..., :-1]
            found = self.classes[np.array([(cumulative < x).sum(-1) for x in levels.ravel()])]
        else:
            found = parts.quantiles(self._stacked, self.shape, levels.ravel())
        return found.reshape(levels.shape + self.shape)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Computes the predictive probability that each entry is at most ``y``.

        It includes the observation noise, and is exact where `interval` is.

        Args:
            y: One value for all the entries, one for each, or any array that broadcasts against the
                site's shape. Ordered classes are given by their labels.

        Returns:
            An array of the shape to which ``y`` and the site broadcast.
        """
        given = np.asarray(arrays.to_array(self._expected.matched(y)))
        if frames.is_frame(y) and given.shape == (*self.shape, 1):
            given = given[..., 0]
        try:
            shape = np.broadcast_shapes(given.shape, self.shape)
        except ValueError:
            shape = ()
        if shape[max(len(shape) - len(self.shape), 0) :] != self.shape or shape[:1] == (0,):
            raise ValueError(
                f"`y` has shape {given.shape}, which does not broadcast to the prediction's shape "
                f"{self.shape}. Pass one value, or one for each entry on the last axes."
            )
        values = np.broadcast_to(given, shape).reshape(-1, *self.shape)
        if isinstance(self._stacked, CATEGORICAL):
            cumulative = self._cumulative_probs()
            places = [self.encode(x)[..., None] for x in values]
            return np.reshape([np.take_along_axis(cumulative, x, -1) for x in places], shape)
        if values.dtype.kind not in "biuf" or np.isnan(values).any():
            raise ValueError("The values must be numbers, in the units of the fit, with no gaps.")
        return parts.cdfs(self._stacked, self.shape, values.astype(float)).reshape(shape)

    def survival(self, times: ArrayLike) -> np.ndarray:
        """Computes survival curves: the predictive probability that each entry exceeds each time.

        Args:
            times: One time, or a vector of them.

        Returns:
            An array whose axes are those of the site and then any of ``times``, so that each row is
            a curve.
        """
        times = np.asarray(times)
        found = 1 - self.cdf(times.reshape(-1, *(1,) * len(self.shape)))
        return np.moveaxis(found, 0, -1).reshape(self.shape + times.shape)

    def epistemic_interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Computes the central credible interval of the site's mean, which leaves out the noise.

        Args:
            level: The probability that the interval holds. The default is 0.9.

        Returns:
            The lower and the upper end, each with the shape of `mean`.
        """
        check_fraction("level", level)
        levels, stacked = np.array([1 - level, 1 + level]) / 2, self._stacked
        if isinstance(stacked, LatentNormal) and np.any(stacked.latent_scale):
            functions = jax.vmap(
                lambda base: dist.Normal(base.loc, base.latent_scale, validate_args=False)
            )(stacked)
            lower, upper = parts.quantiles(functions, self.shape, levels)
            return lower, upper

        def of_rows(part: dist.Distribution, shape: mixture.Shape, _: slice) -> np.ndarray:
            means = self._moments_of(part, shape)[0]
            return np.moveaxis(np.quantile(means, levels, axis=0), 0, -1)

        lower, upper = np.moveaxis(parts.by_rows(of_rows, stacked, self.shape), -1, 0)
        return lower, upper

    def encode(self, y: ArrayLike) -> np.ndarray:
        """Checks observed values, and converts them to the form in which the site takes them.

        Args:
            y: One observed value for each predicted one. Classes are given by their labels.

        Returns:
            An array with the shape of the site, in which each class is its index in `classes`.
            A masked entry is replaced by a valid value.

        Raises:
            ValueError: The values have the wrong shape, are not finite, or are not valid labels or
                counts.
        """
        return self._observed(y)[0]

    def _observed(self, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """`encode`, and which of the values no mask hides."""
        y = self._expected.matched(y)
        value = np.asarray(self._encoder.encode_targets(y) if self._encoder else arrays.to_array(y))
        if value.shape != self.shape:
            raise ValueError(
                f"`y` has shape {value.shape}, but the prediction of site {self.site!r} has shape "
                f"{self.shape}. Pass one value for each predicted one."
            )
        if value.dtype.kind not in "biuf":
            raise ValueError(f"`y` must be numeric, got dtype {value.dtype}.")
        value, kept = without_padding(value, y, self._mask, self._stacked.event_dim)
        has_ends = isinstance(self._stacked, dist.IntervalCensoredDistribution)
        if (np.isnan(value) if has_ends else ~np.isfinite(value)).any():
            raise non_finite_error("y", value)
        if self._site.integers:
            check_integers("`y`", value, self.site, self._site.integers)
        return (value.astype(int) if self.is_classification else value), kept

    def log_prob(self, y: ArrayLike, *, event: ArrayLike | None = None) -> np.ndarray:
        """Computes the log predictive density of observed values, row by row.

        The density is averaged over the posterior draws before its logarithm is taken. If a row has
        several outputs, it is their joint density. Masked entries are left out, so a row that is
        all masked gets 0.

        Args:
            y: One observed value for each predicted one. Classes are given by their labels.
            event: For times, whether each is that of the event. Where it is false, the result is
                the log probability of lasting longer. By default the model says which are censored.

        Returns:
            The log density of each row, in nats.

        Raises:
            ValueError: The site is deterministic, or ``y`` does not suit it.
        """
        if self._site.kind == "deterministic":
            raise ValueError(f"Site {self.site!r} is deterministic, and so has no density.")
        self = self._with_events(event)
        (value, kept), total = self._observed(y), np.float64(-np.inf)

        def of_part(part: dist.Distribution) -> np.ndarray:
            return parts.precisely(mixture.log_probs_of, part, self.shape, value[None])

        for _, each in parts.by_draws(of_part, self._stacked, self.shape):
            each = np.where(kept, each, 0)
            with np.errstate(invalid="ignore"):
                rows = logsumexp(each.sum(axis=tuple(range(2, each.ndim))), axis=0)
                total = np.logaddexp(total, rows, dtype=np.float64)
        return (total - np.log(self.num_samples)).astype(each.dtype)

    def sample(self, rng_key: jax.Array, num_samples: int | None = None) -> np.ndarray:
        """Draws values of the site from the predictive distribution, with observation noise.

        Args:
            rng_key: A JAX key.
            num_samples: The number of values to draw. By default there is one for each posterior
                draw.

        Returns:
            An array of shape ``(num_samples, *shape)``. Classes are given by their labels.
        """
        count = self.num_samples if num_samples is None else num_samples
        check_count("num_samples", count)
        labels = self.classes if self.is_classification else None
        dtype = jax.dtypes.canonicalize_dtype(float) if labels is None else labels.dtype
        each, what = math.prod(self.shape) * np.dtype(dtype).itemsize, f"shape {self.shape}"
        chunks.check_draws(count, lambda n: n * each, what, "predict fewer rows at a time")
        found = parts.draws(self._stacked, self.shape, as_key(rng_key), int(count))
        return chunks.collect(((at, x if labels is None else labels[x]) for at, x in found), count)

    @property
    def is_classification(self) -> bool:
        """Whether the site is Categorical or Bernoulli."""
        return isinstance(self._stacked, CATEGORICAL + BERNOULLI)

    def _count_classes(self) -> int:
        if (count := mixture.num_classes(self._stacked)) is None:
            raise ValueError(
                f"Site {self.site!r} is {type(self._stacked).__name__}, which has no classes: "
                "use `mean`, `std` and `interval`."
            )
        return count

    def _probs_of(self, part: dist.Distribution) -> np.ndarray:
        return np.exp(parts.on_host(mixture.class_log_probs, part, self.shape))

    @cached_property
    def _probs(self) -> np.ndarray:
        self._count_classes()
        return self._average(self._probs_of)

    @property
    def probs(self) -> np.ndarray:
        """The predictive probability of each class, on a last axis in the order of `classes`."""
        return self._probs.copy()

    @property
    def classes(self) -> np.ndarray:
        """The label of each class."""
        count = self._count_classes()
        labels = self._encoder.classes if self._encoder else None
        return np.arange(count) if labels is None else np.asarray(labels)

    @property
    def labels(self) -> np.ndarray:
        """The label of the most probable class for each row."""
        return self.classes[self.probs.argmax(axis=-1)]

    @property
    def entropy(self) -> np.ndarray:
        """The entropy of `probs`, in nats."""
        return entr(self.probs).sum(axis=-1)

    @property
    def mutual_information(self) -> np.ndarray:
        """The part of `entropy` that comes from disagreement between the draws, in nats."""
        total = self.entropy
        return np.maximum(total - self._average(lambda x: entr(self._probs_of(x)).sum(axis=-1)), 0)


class ProbitPrediction(Prediction):
    """Class probabilities by the probit approximation, which needs no posterior draws.

    Each logit is replaced by its mean divided by ``sqrt(1 + pi * variance / 8)``.

    Attributes:
        logit_mean: The mean of each logit under the linearised model. For an ensemble, the first
            axis runs over the members.
        logit_variance: The variance of each logit, in the same shape.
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
