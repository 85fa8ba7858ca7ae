"""A GP at new inputs, given whitened values at others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from numpyro_bnn._src.gp.cholesky import factorize, variance_left, whiten
from numpyro_bnn._src.gp.kernels import Kernel
from numpyro_bnn._src.gp.paths import Path, draw_path
from numpyro_bnn._src.gp.sites import check_features
from numpyro_bnn._src.jaxpr.coupling import row_by_row
from numpyro_bnn._src.model.processes.messages import Context, FunctionKeys

# Bounds the memory of a prediction: the most entries of the cross-covariance that are held at once.
_NUMBERS_AT_ONCE = 2**25


def covariance(kernel: Kernel, x1: jax.Array, x2: jax.Array | None = None) -> jax.Array:
    """The kernel matrix, marked so that its arithmetic is not taken for a hidden layer."""
    return checkpoint_name(kernel(x1, x2), "covariance")


def _is_built_in(kernel: Kernel) -> bool:
    """Another kernel may read all its rows, as one that scales by their spread does."""
    parts = (x for x in vars(kernel).values() if isinstance(x, Kernel))
    return type(kernel).__module__.startswith("numpyro_bnn.") and all(map(_is_built_in, parts))


class Conditional(NamedTuple):
    """A GP whose values at ``inputs``, with any noise, are ``root whitened``.

    Only the inputs that are ``kept`` count, if that is given. ``noise`` is the variance of each
    one's noise, with the jitter.
    """

    kernel: Kernel
    inputs: jax.Array
    root: jax.Array
    whitened: jax.Array
    noise: jax.Array
    kept: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values at the inputs."""
        return self.whitened.shape

    def by_row_and_shared(self, of_rows: Any) -> tuple[Any, Any]:
        """What must read only its own row, and what no row at all, for rows to be left out."""
        fixed = jnp.ones((2, *self.inputs.shape[1:]))
        pairs = [] if _is_built_in(self.kernel) else [(self.inputs, fixed), (fixed, self.inputs)]
        return (of_rows, self.inputs, [self.kernel(*x) for x in pairs]), self.kernel(fixed)

    def as_function(self, keys: FunctionKeys, change: "Conditional | None" = None) -> Path:
        """One draw of the whole function, linearised along the tangent ``change`` if given."""
        return draw_path(self, keys, change)

    def _projection(self, x: jax.Array) -> jax.Array:
        check_features(x, self.inputs)
        across = covariance(self.kernel, self.inputs, x)
        across = across if self.kept is None else jnp.where(self.kept[:, None], across, 0.0)
        return whiten(self.root, across)

    def _mean(self, projection: jax.Array) -> jax.Array:
        return jnp.matmul(projection.T, self.whitened, precision="highest")

    def _moments(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        projection = self._projection(x)
        variance = variance_left(self.kernel.diag(x), jnp.sum(projection**2, axis=0))
        std = checkpoint_name(jnp.sqrt(variance), "covariance")
        return self._mean(projection), std.reshape((-1,) + (1,) * (self.whitened.ndim - 1))

    def moments(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each row's mean, and its standard deviation in a shape that broadcasts against that."""
        return row_by_row(self._in_parts, x)

    def _in_parts(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        count = max(_NUMBERS_AT_ONCE // len(self.inputs), 1)
        if len(x) <= count:
            return self._moments(x)
        parts = -(-len(x) // count)
        rows = (jnp.arange(parts * count) % len(x)).reshape(parts, count)
        found = jax.lax.map(jax.checkpoint(lambda part: self._moments(jnp.asarray(x)[part])), rows)
        return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[: len(x)], found)

    def draw(self, x: jax.Array, context: Context) -> jax.Array:
        """The function at ``x``, with the noise that inference asks for."""
        if not context.is_joint:
            mean, std = self.moments(x)
            return mean + std * context.noise(mean.shape)
        projection, prior = self._projection(x), covariance(self.kernel, x)
        with jax.default_matmul_precision("highest"):
            root = factorize(prior - projection.T @ projection, variance=jnp.diagonal(prior)).root
            mean = self._mean(projection)
            return mean + root @ context.noise(mean.shape)
