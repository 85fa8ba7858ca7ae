"""`Gaussian`: what natural-gradient VI and the Laplace approximation produce."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.noise import subkey
from numpyro_bnn.core.options import as_key
from numpyro_bnn.linalg.structures import Structure


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gaussian:
    """A Gaussian over a flat vector of unconstrained values.

    Attributes:
        mean: Its mean, in the order of ``Target.layout``.
        structure: Its precision, such as `Diagonal` or `Dense`.
    """

    mean: jax.Array
    structure: Structure

    @property
    def size(self) -> int:
        """The length of a draw."""
        return len(self.mean)

    def sample(self, rng_key: jax.Array, num_samples: int) -> jax.Array:
        """Independent draws, one to a row."""
        return _sample(self, as_key(rng_key), int(num_samples))

    def log_prob(self, value: jax.Array) -> jax.Array:
        """The log density of vectors along the last axis."""
        distance = jnp.sum(self.structure.whiten(value - self.mean) ** 2, axis=-1)
        return 0.5 * (len(self.mean) - distance) - self.entropy()

    def entropy(self) -> jax.Array:
        """The differential entropy, in nats."""
        return 0.5 * (len(self.mean) * math.log(2 * math.pi * math.e) + self.structure.log_det())

    def variance(self) -> jax.Array:
        """The marginal variances."""
        return self.structure.variance()

    def covariance(self) -> jax.Array:
        """The covariance as a dense matrix."""
        root = self.structure.color(jnp.eye(len(self.mean)))
        return jnp.matmul(root.T, root, precision="highest")


@compiled
def _sample(gaussian: Gaussian, rng_key: jax.Array, num_samples: int) -> jax.Array:
    noise = jax.random.normal(subkey(rng_key), (num_samples, len(gaussian.mean)))
    return gaussian.mean + gaussian.structure.color(noise)
