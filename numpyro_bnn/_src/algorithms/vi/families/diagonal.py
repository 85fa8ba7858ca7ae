"""Families with a number or two for each value, which they keep by site."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn._src.algorithms.vi.parts import Estimate, Family, Q, Rates, View
from numpyro_bnn._src.distributions import Diagonal, Factorized, Gaussian
from numpyro_bnn._src.distributions.factors import Dropped
from numpyro_bnn._src.distributions.natural import growth
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tempering import as_names
from numpyro_bnn._src.options import check_fraction, check_positive
from numpyro_bnn._src.runtime.noise import normal_like, subkey
from numpyro_bnn._src.types import Position

_SMALL = 20_000  # Up to this many values, a second gradient and a running average are cheap.
_FIRST_WIDTH = 0.1  # The default `init_scale`, relative to a site's scale.
_LEAST_PRECISION = 1e-16  # Under a square root, this is Adam's epsilon.


def inverse_root(precision: jax.Array) -> jax.Array:
    """The standard deviation. With JAX 0.10, a CPU takes three times as long over ``rsqrt``."""
    return jnp.sqrt(1 / precision)


def first_precision(target: Target, mean: Position, init_scale: float | None) -> Position:
    """The precision of ``init_scale``, or else of the posterior that `update` starts from."""
    if init_scale is None and target.earlier is not None:
        return target.layout.unravel(1 / target.earlier.gaussian.variance())
    scales = target.step_scales()
    return {
        name: jnp.full_like(x, (init_scale or _FIRST_WIDTH * scales[name]) ** -2)
        for name, x in mean.items()
    }


@dataclass(frozen=True)
class DiagonalGaussian(Family):
    """A Gaussian with a diagonal covariance, whose mean and variances are both learned.

    Args:
        init_scale: The initial standard deviation. The default, None, is a tenth of each site's
            scale.
        square_root: Whether the mean's step is divided by the square root of the precision, as in
            RMSprop and Adam. The default, False, divides it by the precision.
    """

    init_scale: float | None = None
    _: KW_ONLY
    square_root: bool = False

    def __post_init__(self) -> None:
        check_positive("init_scale", self.init_scale, optional=True)

    @staticmethod
    def is_small(target: Target) -> bool:
        """Whether a second gradient and a running average are cheap."""
        return target.layout.size <= _SMALL

    def init(self, target: Target, rng_key: jax.Array) -> Q:
        mean = target.init(rng_key)
        return {"loc": mean, "precision": first_precision(target, mean, self.init_scale)}

    def move(self, view: View, q: Q, estimate: Estimate, rates: Rates) -> Q:
        precision = jax.tree.map(
            lambda s, r: jnp.maximum(s * growth(r, rates.curvature), _LEAST_PRECISION),
            q["precision"],
            estimate.ratio,
        )
        scaling = jax.tree.map(jnp.sqrt, precision) if self.square_root else precision
        step = optax.tree.div(estimate.gradient, scaling)
        return {"loc": optax.tree.add_scale(q["loc"], -rates.mean, step), "precision": precision}

    def distribution(self, target: Target, q: Q) -> Gaussian:
        return Gaussian(
            target.layout.ravel(q["loc"]), Diagonal(target.layout.ravel(q["precision"]))
        )


@dataclass(frozen=True)
class FixedGaussian(Family):
    """A Gaussian of which only the mean is learned. The rule is then gradient descent.

    Args:
        scale: The standard deviation of every value, by default 1. The step of the mean is the rate
            times the square of this.
    """

    scale: float = 1.0

    is_learned = False

    def __post_init__(self) -> None:
        check_positive("scale", self.scale)

    def init(self, target: Target, rng_key: jax.Array) -> Q:
        return {"loc": target.init(rng_key)}

    def point(self, q: Q, rng_key: jax.Array, delta: bool) -> Position:
        """Where to take the gradient."""
        if delta:
            return q["loc"]
        return optax.tree.add_scale(q["loc"], self.scale, normal_like(rng_key, q["loc"]))

    def move(self, view: View, q: Q, estimate: Estimate, rates: Rates) -> Q:
        rate = rates.mean * self.scale**2
        return {"loc": optax.tree.add_scale(q["loc"], -rate, estimate.gradient)}

    def distribution(self, target: Target, q: Q) -> Gaussian:
        mean = target.layout.ravel(q["loc"])
        return Gaussian(mean, Diagonal(jnp.full_like(mean, self.scale**-2)))


@dataclass(frozen=True)
class Dropout(Family):
    """For each unit, a mixture of two narrow Gaussians of fixed width and weight, one at zero.

    The rule is then training with dropout. A unit is a vector along a site's last axis, so for a
    layer of shape (inputs, outputs) it is the weights out of one input. In a site of one axis, a
    unit is one element.

    Args:
        keep_prob: The probability that a unit is kept, by default 0.9.
        sites: The names of the sites whose units may be dropped. The default, None, takes those of
            two or more axes.

    References:
        Khan and Rue (2023), "The Bayesian Learning Rule", https://arxiv.org/abs/2107.04562.
    """

    keep_prob: float = 0.9
    sites: str | Iterable[str] | None = None

    is_learned = False

    def __post_init__(self) -> None:
        check_fraction("keep_prob", self.keep_prob)
        object.__setattr__(self, "sites", as_names(self.sites))

    def bind(self, target: Target) -> Family:
        layout = target.layout
        usual = [name for name, shape in zip(layout.names, layout.shapes, strict=True) if shape[1:]]
        sites = as_names(self.sites) or tuple(usual)
        if not sites or not set(sites) <= set(layout.names):
            raise ValueError(f"`sites` must name some of {list(layout.names)}, got {list(sites)}.")
        return replace(self, sites=sites)

    def init(self, target: Target, rng_key: jax.Array) -> Q:
        return {"loc": target.init(rng_key)}

    def _factors(self, q: Q) -> dict[str, Any]:
        sites = self.sites or ()
        return {n: Dropped(x, self.keep_prob if n in sites else 1.0) for n, x in q["loc"].items()}

    def point(self, q: Q, rng_key: jax.Array, delta: bool) -> Position:
        """Where to take the gradient. Only a unit that is kept moves, and for all of them."""
        position = {}
        for i, (name, factor) in enumerate(self._factors(q).items()):
            fixed = jax.lax.stop_gradient(factor.loc)
            position[name] = factor.mask(subkey(rng_key, i)) * (
                fixed + (factor.loc - fixed) / factor.keep
            )
        return position

    def move(self, view: View, q: Q, estimate: Estimate, rates: Rates) -> Q:
        return {"loc": optax.tree.add_scale(q["loc"], -rates.mean, estimate.gradient)}

    def distribution(self, target: Target, q: Q) -> Factorized:
        return Factorized(self._factors(q), target.layout)
