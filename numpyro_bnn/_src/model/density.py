"""The terms of a model's log density."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_bnn._src.model.families import castable, is_real, mask_of, unwrap
from numpyro_bnn._src.model.state.settings import unvalidated
from numpyro_bnn._src.model.tracing import bijector
from numpyro_bnn._src.model.weighting.missing import observed_half
from numpyro_bnn._src.types import Position, Trace

_MANY = 2048


class Term(NamedTuple):
    """One sample site of a model that has been run.

    Attributes:
        fn: Its distribution.
        value: Its constrained value.
        weight: What multiplies its log density: the model's own scale, and N/B for a minibatch.
        free: Its unconstrained value, or None if it is not latent.
        expected: Its log density, if that is an average over the residuals of sparse GPs.
        jacobian_scale: What the model's `scale` handlers multiply its Jacobian by, if any do.
        jacobian_mask: Which of its batch elements the `mask` handlers leave, if there are any.
        is_imputed: Whether it is the latent site of an ``obs_mask``.
    """

    fn: Any
    value: jax.Array
    weight: Any
    free: jax.Array | None
    expected: jax.Array | None = None
    jacobian_scale: Any = None
    jacobian_mask: jax.Array | None = None
    is_imputed: bool = False

    def log_prob(self) -> jax.Array:
        """The log density of each batch element, unweighted."""
        if self.expected is not None:
            return self.expected
        if self.free is None:
            return self.fn.log_prob(castable(self.fn, self.value))
        return unvalidated(self.fn).log_prob(self.value)  # It is in its support already.

    def total(self) -> jax.Array:
        """The weighted log density."""
        if self._is_large_normal():  # One sum of squares, where the density takes three passes.
            loc, scale = unwrap(self.fn).loc, jnp.reshape(unwrap(self.fn).scale, ())
            squares = jnp.sum((self.value - loc) ** 2) / scale / scale
            constant = jnp.size(self.value) * (jnp.log(scale) + math.log(2 * math.pi) / 2)
            return -self.weight * (squares / 2 + constant)
        return jnp.sum(self.weight * self.log_prob())

    def _is_large_normal(self) -> bool:
        """Whether this is a prior over many values, with one scale and one weight for them all."""
        normal = unwrap(self.fn)
        return (
            type(normal) is dist.Normal
            and self.free is not None
            and self.expected is None
            and jnp.size(self.value) >= _MANY
            and jnp.shape(self.value) == self.fn.shape()
            and jnp.size(normal.scale) == 1
            and jnp.ndim(self.weight) == 0
            and mask_of(self.fn) is None
        )

    def log_jacobian(self) -> Any:
        """The log determinant of the map from the unconstrained value.

        As in NumPyro, the `mask` and `scale` handlers apply to it. The entries that ``obs_mask``
        replaces with data would then have a flat density. They get a standard normal one here,
        which is never tempered, and so changes neither the other values nor the evidence.
        """
        mask, scale = self.jacobian_mask, self.jacobian_scale
        if self.free is None or self.fn.support.is_discrete:
            return 0.0
        total: Any = 0.0
        if self.is_imputed and mask is not None:
            total += jnp.sum(~mask * self._by_element(dist.Normal().log_prob(self.free)))
        if is_real(self.fn):
            return total
        transform = bijector({"type": "sample", "fn": self.fn})
        log_det = self._by_element(transform.log_abs_det_jacobian(self.free, self.value))
        log_det = log_det if mask is None else jnp.where(mask, log_det, 0.0)
        return total + jnp.sum(log_det if scale is None else scale * log_det)

    def _by_element(self, values: jax.Array) -> jax.Array:
        """Sums over all axes but those of the batch."""
        batch_ndim = jnp.ndim(self.value) - self.fn.event_dim
        return jnp.sum(values, axis=tuple(range(batch_ndim, jnp.ndim(values))))


class LogDensity(NamedTuple):
    """The untempered parts of a log density, each scaled to all the data."""

    log_likelihood: jax.Array
    log_prior: jax.Array
    log_jacobian: jax.Array


def terms_of(trace: Trace, position: Position) -> dict[str, Term]:
    """The sample sites of a trace that was run at ``position``, less the integrated ones."""
    return {
        name: Term(
            site["fn"],
            site["value"],
            1.0 if site["scale"] is None else site["scale"],
            position.get(name),
            jacobian_scale=site.get("jacobian_scale"),
            jacobian_mask=site.get("jacobian_mask"),
            is_imputed=observed_half(name) in trace,
        )
        for name, site in trace.items()
        if site["type"] == "sample" and not site.get("is_drawn")
    }
