"""`Gaussian`: what natural-gradient VI, the Laplace approximation and SWAG produce."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from numpyro_bnn._src.distributions.blocks import Blocks
from numpyro_bnn._src.distributions.structures import Structure
from numpyro_bnn._src.options import as_key
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import subkey


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gaussian:
    """A Gaussian posterior, as natural-gradient VI, the Laplace approximation and SWAG produce.

    It is over one flat vector of the unconstrained values of all latent sites. For values by site
    name, in the model's own coordinates, use `Posterior.sample`.

    Attributes:
        mean: The mean, of shape (size,), in the order of ``Target.layout``.
        structure: The covariance, as a `linalg.Diagonal`, `linalg.Dense`, `linalg.LowRank` or
            `linalg.Kronecker`, or as `linalg.Blocks` of these.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import numpyro_bnn as bnn
        >>> structure = bnn.linalg.Diagonal(precision=jnp.array([4.0, 1.0]))
        >>> gaussian = bnn.Gaussian(jnp.zeros(2), structure)
        >>> gaussian.variance().tolist()
        [0.25, 1.0]
        >>> gaussian.sample(jax.random.key(0), 100).shape
        (100, 2)
    """

    mean: jax.Array
    structure: Structure

    @property
    def size(self) -> int:
        """The number of values in one draw."""
        return len(self.mean)

    def sample(self, rng_key: jax.Array, num_samples: int) -> jax.Array:
        """Draws independent unconstrained vectors.

        Args:
            rng_key: A JAX random key.
            num_samples: The number of draws.

        Returns:
            An array of shape (num_samples, size).
        """
        return _sample(self, as_key(rng_key), int(num_samples))

    @property
    def fixed(self) -> tuple[str, ...]:
        """The names of the sites with no variance, as in a last-layer Laplace approximation."""
        return self.structure.fixed if isinstance(self.structure, Blocks) else ()

    @property
    def _dimension(self) -> int:
        cov = self.structure
        return self.size - (cov.layout.select(cov.fixed).size if isinstance(cov, Blocks) else 0)

    def log_prob(self, value: jax.Array) -> jax.Array:
        """Computes the log density. A site with no variance adds nothing to it.

        Args:
            value: Unconstrained vectors, of shape (..., size).

        Returns:
            The log density of each vector, of shape (...).
        """
        distance = jnp.sum(self.structure.whiten(value - self.mean) ** 2, axis=-1)
        return 0.5 * (self._dimension - distance) - self.entropy()

    def entropy(self) -> jax.Array:
        """Computes the differential entropy of the sites that vary.

        Returns:
            A scalar, in nats.
        """
        return 0.5 * (self._dimension * math.log(2 * math.pi * math.e) + self.structure.log_det())

    def variance(self) -> jax.Array:
        """Computes the marginal variance of each value.

        Returns:
            The diagonal of the covariance, of shape (size,).
        """
        return _variance(self.structure)

    def covariance(self) -> jax.Array:
        """Computes the whole covariance, whose memory grows as the square of ``size``.

        Returns:
            A matrix of shape (size, size).
        """
        root = self.structure.color(jnp.eye(len(self.mean)))
        return jnp.matmul(root.T, root, precision="highest")


@compiled
def _variance(structure: Structure) -> jax.Array:
    return structure.variance()


@compiled
def _sample(gaussian: Gaussian, rng_key: jax.Array, num_samples: int) -> jax.Array:
    noise = jax.random.normal(subkey(rng_key), (num_samples, len(gaussian.mean)))
    return gaussian.mean + gaussian.structure.color(noise)
