"""Exact Gaussian process regression, with the function integrated out."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_bnn._src.gp import cholesky, sites
from numpyro_bnn._src.gp.conditional import Conditional, covariance
from numpyro_bnn._src.gp.kernels import KernelLike, as_kernel
from numpyro_bnn._src.model.processes.joint import JointRows, LatentNormal
from numpyro_bnn._src.model.processes.messages import Context, enter
from numpyro_bnn._src.options import as_key


class MarginalNormal(JointRows):
    """A GP plus normal noise, of shape (rows,) or (rows, outputs).

    Args:
        loc: The mean.
        prior: The function's covariance.
        noise: The variance of each row's noise.
        kept: Which rows the density reads, or None for all. Draws cover all the rows regardless.

    Attributes:
        factor: The Cholesky factorisation of ``prior`` plus the noise. In it, a row that is not
            kept is a standard normal on its own.
    """

    pytree_data_fields = ("loc", "prior", "noise", "kept", "factor")

    def __init__(
        self, loc: jax.Array, prior: jax.Array, noise: jax.Array, kept: jax.Array | None = None
    ) -> None:
        self.loc, self.prior, self.noise, self.kept = loc, prior, noise, kept
        if kept is not None:
            prior, noise = jnp.where(kept[:, None] & kept, prior, 0.0), jnp.where(kept, noise, 1.0)
        self.factor = cholesky.factorize(prior, noise, count=None if kept is None else kept.sum())
        super().__init__(event_shape=loc.shape)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def mean(self) -> jax.Array:
        return self.loc

    @property
    def variance(self) -> jax.Array:
        return self._by_row(jnp.diagonal(self.prior)) + self._noise

    @property
    def of_rows(self) -> tuple[jax.Array, ...]:
        return self.loc, self.noise, *(() if self.kept is None else (self.kept,))

    @property
    def _noise(self) -> jax.Array:
        return self._by_row(self.noise + self.factor.added)

    def mask(self, mask: Any) -> dist.Distribution:
        """The `mask` handlers call this, and `marginal` has put their masks in ``kept``."""
        return super().mask(mask) if self.kept is None else self

    def residuals(self, value: jax.Array) -> jax.Array:
        """``value`` less the mean, and zero in the rows that are not kept."""
        residuals = value - self.loc
        return residuals if self.kept is None else jnp.where(self._by_row(self.kept), residuals, 0)

    def _by_row(self, values: jax.Array) -> jax.Array:
        return jnp.broadcast_to(values, self.loc.shape[::-1]).T

    def _draw(self, root: jax.Array, key: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, self.event_shape)
        return self.loc + jnp.matmul(root, noise, precision="highest")

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        factor = self.factor if self.kept is None else cholesky.factorize(self.prior, self.noise)
        keys = jax.random.split(as_key(key), sample_shape).ravel()
        draws = jax.vmap(self._draw, (None, 0))(factor.root, keys)
        return draws.reshape(sample_shape + self.event_shape)

    def log_prob(self, value: jax.Array) -> jax.Array:
        residuals = self.residuals(value)
        if residuals.ndim > self.event_dim:
            return jax.vmap(self.log_prob)(value)
        columns = residuals.reshape(len(residuals), -1)
        total = cholesky.log_density(self.factor.matrix, self.factor.root, columns)
        if self.kept is None:
            return total
        return total + jnp.sum(self._by_row(~self.kept)) * math.log(2 * math.pi) / 2

    def given_the_others(self, value: jax.Array) -> LatentNormal:
        root, residuals = self.factor.root, self.residuals(value)
        precision = self._by_row(jnp.sum(cholesky.inverse_root(root) ** 2, axis=0))
        loc = self.loc + residuals - cholesky.solve(root, residuals) / precision
        latent = jnp.sqrt(jnp.maximum(1 / precision - self._noise, 0))
        return LatentNormal(loc, jax.lax.rsqrt(precision), latent)

    def given_a_function(self, rng_key: jax.Array) -> dist.Normal:
        function = self._draw(cholesky.factorize(self.prior).root, rng_key)
        return dist.Normal(function, jnp.sqrt(self._noise))


def marginal(
    name: str,
    kernel: KernelLike,
    x: ArrayLike,
    noise_scale: ArrayLike,
    obs: jax.Array | np.ndarray | None = None,
    *,
    mean: ArrayLike = 0.0,
    num_outputs: int | None = None,
) -> jax.Array:
    """Exact GP regression: observes a Gaussian process plus noise, with the GP integrated out.

    The site has the distribution ``N(mean, kernel(x) + diag(noise_scale²))``, so its log density is
    the marginal likelihood, and only the hyperparameters are left to infer. `Posterior.predict`
    conditions on the training data. The cost is cubic in the rows, and minibatches are not
    possible. For more rows, see `sparse` and `hsgp`.

    If some targets are missing, call this under ``numpyro.handlers.mask`` with an entry for each
    row. The GP is then that of the other rows, whatever the masked ones hold.

    Args:
        name: The name of the observed site.
        kernel: The covariance function, from `gp.kernels` or from tinygp.
        x: The inputs, with rows first. They may be the features that a network computes.
        noise_scale: The standard deviation of the noise: one number, or one for each row.
        obs: The targets, of shape (rows,), or (rows, outputs) for independent outputs that share
            the kernel and the noise. With None, the default, the site is sampled.
        mean: The GP's prior mean, which must broadcast against the targets. The default is 0.
        num_outputs: The number of outputs. By default it is read from ``obs``, so pass it only to
            draw several outputs from the prior.

    Returns:
        The site's value: ``obs`` if it is given, and else a draw.

    Examples:
        Under a smooth kernel, a slow wave has a higher marginal likelihood than a fast one:

        >>> import numpy as np
        >>> from numpyro.infer.util import log_density
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     bnn.gp.marginal("y", bnn.gp.kernels.RBF(lengthscale=1.0), x, 0.1, obs=y)
        >>> x = np.linspace(0, 3, 20)
        >>> slow, _ = log_density(model, (x, np.sin(x)), {}, {})
        >>> fast, _ = log_density(model, (x, np.sin(8 * x)), {}, {})
        >>> bool(slow > fast)
        True

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.
    """
    context, x = enter(name), sites.as_rows(name, "x", x)
    known = jnp.shape(obs) if context.given is None and obs is not None else ()
    known = known if context.given is None else context.given.shape
    own = sites.output_shape(num_outputs)
    shape = (len(x), *(own or known[1:2]))
    if obs is not None and jnp.shape(obs) != shape:
        raise ValueError(
            f"`obs` of the GP {name!r} has shape {jnp.shape(obs)}, but `x` has {len(x)} rows and "
            f"so it must have shape {shape}."
        )
    mean = sites.broadcast_argument(name, "mean", mean, shape)
    noise = sites.broadcast_argument(name, "noise_scale", noise_scale, shape[:1]) ** 2
    mask = numpyro.get_mask()
    kept = _kept_rows(name, mask, shape)
    if context.given is not None:  # The handlers will mask this distribution's batch.
        fn = _predictive(context, x, mean, noise).to_event(len(shape) - np.ndim(mask))
        return numpyro.sample(name, fn, obs=obs, infer=sites.hints("marginal"))

    kernel = as_kernel(kernel)
    if kept is not None and (isinstance(x, jax.Array) or not np.isfinite(x).all()):
        x = jnp.where((kept | jnp.isfinite(x).T).T, x, jnp.asarray(x)[jnp.argmax(kept)])
    prior = covariance(kernel, x)
    fn = MarginalNormal(mean, prior, noise, kept)
    factor = fn.factor
    checks = *sites.factor_checks(name, factor, noise), sites.resolution_check(name, kernel, x)
    value = numpyro.sample(name, fn, obs=obs, infer=sites.hints("marginal"))
    whitened = cholesky.whiten(factor.root, fn.residuals(value))
    state = Conditional(kernel, x, factor.root, whitened, noise + factor.added, kept)
    context.record(state, lambda: prior, *checks)
    return value


def _kept_rows(name: str, mask: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Which rows the `mask` handlers leave, or None if there are no such handlers."""
    if mask is None or mask is True:
        return None
    if np.shape(mask) not in ((), shape[:1], shape[:1] + (1,) * len(shape[1:])):
        raise ValueError(
            f"The mask around the GP {name!r} must have one entry for each of its {shape[0]} rows, "
            f"but is of size {' x '.join(map(str, np.shape(mask)))}. If outputs miss different "
            "rows, give each output its own `marginal`, with the same kernel."
        )
    return jnp.broadcast_to(jnp.ravel(mask), shape[:1])


def _predictive(context: Context, x: jax.Array, mean: jax.Array, noise: jax.Array) -> LatentNormal:
    given: Conditional = context.given
    context.record(given, lambda: given.kernel(x))
    loc, std = (given.draw(x, context), 0.0) if context.is_joint else given.moments(x)
    std = jnp.broadcast_to(std, mean.shape)
    scale = jnp.sqrt((std.T**2 + noise).T + jnp.finfo(noise.dtype).tiny)
    return LatentNormal(mean + loc, scale, std, validate_args=False)
