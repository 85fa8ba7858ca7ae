"""Reading a site's distribution through the wrappers that plates, events and masks put on it."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

CATEGORICAL = (dist.CategoricalLogits, dist.CategoricalProbs)
BERNOULLI = (dist.BernoulliLogits, dist.BernoulliProbs)
ONE_SIDED_CENSORED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)
CENSORED = (*ONE_SIDED_CENSORED, dist.IntervalCensoredDistribution)
#: Truncations of a location-scale family. Those of a Gamma are other classes.
TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
#: The Cholesky factor that a distribution keeps beside a matrix that it was given.
_FACTORS = {"covariance_matrix": "scale_tril", "precision_matrix": "scale_tril"}


def unwrap(fn: dist.Distribution) -> Any:
    """The distribution under any expansion, reinterpreted axes and masks."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def with_base(fn: dist.Distribution, base: dist.Distribution) -> Any:
    """``fn`` with ``base`` in the place of ``unwrap(fn)``."""
    old = unwrap(fn)
    return jax.tree.map(lambda x: base if x is old else x, fn, is_leaf=lambda x: x is old)


class LeftOut(dist.MaskedDistribution):
    """A mask over real data, such as padding and held-out rows are.

    NumPyro's mask puts a 0 or a 1 in the place of each hidden value. Far from the data a density
    can overflow there, and make the whole gradient NaN. This one keeps a value that is supported.
    """

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        """The log density, and zero where the mask is false."""
        kept, fn = _own_mask(self), self.base_dist
        return jnp.where(kept, fn.mask(kept | fn.support(value)).log_prob(value), 0.0)


def mask_of(fn: dist.Distribution, left_out: bool = True) -> jax.Array | None:
    """Which batch elements of ``unwrap(fn)`` count, or None if there is no mask.

    Without ``left_out`` only the model's own masks are read, whose hidden values may be anything.
    """
    event_dim, mask = unwrap(fn).event_dim, None
    while isinstance(fn, _WRAPPERS):
        if isinstance(fn, dist.MaskedDistribution) and (left_out or not isinstance(fn, LeftOut)):
            own = _own_mask(fn)
            own = jnp.reshape(own, jnp.shape(own) + (1,) * (fn.event_dim - event_dim))
            mask = own if mask is None else mask & own
        fn = fn.base_dist
    return mask


def _own_mask(fn: dist.Distribution) -> jax.Array:
    """It has no public name, but is the one leaf that the wrapper adds."""
    inner = jax.tree.leaves(fn.base_dist)
    if added := [x for x in jax.tree.leaves(fn) if not any(x is y for y in inner)]:
        return added[0]
    # A Python bool is no leaf, and shows in the density of a stand-in.
    stand_in = jax.tree.map(lambda _: dist.Normal(), fn, is_leaf=lambda node: node is fn.base_dist)
    return stand_in.log_prob(0.0) != 0


def base_support(fn: dist.Distribution) -> Any:
    """The support of one element, under any reinterpreted axes."""
    support = unwrap(fn).support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_real(fn: dist.Distribution) -> bool:
    """Whether ``fn`` is supported on all real numbers."""
    return isinstance(base_support(fn), type(constraints.real))


def parameters(base: dist.Distribution) -> dict[str, Any]:
    """The parameters that an unwrapped distribution was built from, each in one form."""
    found = {name: value for name, value in base.get_args().items() if value is not None}
    return {name: x for name, x in found.items() if _FACTORS.get(name) not in found}


def castable(fn: dist.Distribution, value: Any) -> Any:
    """``value`` in a dtype that ``fn.log_prob`` takes: labels may come as floats or booleans."""
    dtype = jnp.result_type(value)
    if isinstance(unwrap(fn), CATEGORICAL) and not jnp.issubdtype(dtype, jnp.signedinteger):
        return jnp.asarray(value).astype(int)
    return jnp.asarray(value).astype(float) if dtype == jnp.bool_ else value


def bounds(support: Any) -> tuple[Any, Any]:
    """The least and the greatest value of one element, which may be infinite."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.boolean)):
        return 0, 1
    return getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)


def has_own_support(base: dist.Distribution) -> bool:
    """Whether a continuous family's support follows its arguments, as a Uniform's does."""
    return isinstance(type(base).support, property) and not base.support.is_discrete


def is_circular(fn: dist.Distribution) -> bool:
    """Whether the values of ``fn`` are angles."""
    return isinstance(base_support(fn), type(constraints.circular))


def nested(fn: dist.Distribution) -> Iterator[dist.Distribution]:
    """``fn``, and every distribution that it is made of."""
    yield fn
    for x in jax.tree.leaves(fn, lambda x: x is not fn and isinstance(x, dist.Distribution)):
        if isinstance(x, dist.Distribution):
            yield from nested(x)


def is_censored(fn: dist.Distribution) -> bool:
    """Whether ``fn`` or a part of it is censored. Its draws then do not follow its density."""
    return any(isinstance(x, CENSORED) for x in nested(fn))


def has_censored_values(fn: dist.Distribution) -> bool:
    """Whether any value is marked as censored, or is an interval. The marks must not be traced."""
    parts = (x for x in nested(fn) if isinstance(x, CENSORED))
    return any(not isinstance(x, ONE_SIDED_CENSORED) or np.any(x.censored) for x in parts)
