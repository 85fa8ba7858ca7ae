"""Right censoring whose density holds far out in a normal tail."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr


class RightCensoredNormal(dist.RightCensoredDistribution):
    """For a Normal or a LogNormal. NumPyro's density is flat beyond five standard deviations."""

    def log_prob(self, value: Any) -> jax.Array:
        base = self.base_dist
        z = (
            (jnp.log(value) if isinstance(base, dist.LogNormal) else value) - base.loc
        ) / base.scale
        return jnp.where(self.censored, log_ndtr(-z), base.log_prob(value))


def right_censored(base: dist.Distribution, censored: Any) -> dist.Distribution:
    """``base``, whose value is only a lower bound where ``censored`` is true."""
    is_normal = type(base) in (dist.Normal, dist.LogNormal)
    return (RightCensoredNormal if is_normal else dist.RightCensoredDistribution)(base, censored)
