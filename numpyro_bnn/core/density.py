"""The terms of a model's log density."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro

from numpyro_bnn.core.families import castable, is_real
from numpyro_bnn.core.tracing import Trace, bijector
from numpyro_bnn.core.types import Position


class Term(NamedTuple):
    """One sample site of a model that has been run.

    Attributes:
        fn: Its distribution.
        value: Its constrained value.
        weight: What multiplies its log density: the model's own scale, and N/B for a minibatch.
        free: Its unconstrained value, or None if it is not latent.
        expected: Its log density, if that is an average over the residuals of sparse GPs.
    """

    fn: Any
    value: jax.Array
    weight: Any
    free: jax.Array | None
    expected: jax.Array | None = None

    def log_prob(self) -> jax.Array:
        """The log density of each batch element, unweighted."""
        if self.expected is not None:
            return self.expected
        if self.free is None:
            return self.fn.log_prob(castable(self.fn, self.value))
        with numpyro.validation_enabled(False):  # A latent value is in its support already.
            return self.fn.log_prob(self.value)

    def total(self) -> jax.Array:
        """The weighted log density."""
        return jnp.sum(self.weight * self.log_prob())

    def log_jacobian(self) -> Any:
        """The log determinant of the map from the unconstrained value."""
        if self.free is None or is_real(self.fn) or self.fn.support.is_discrete:
            return 0.0
        transform = bijector({"type": "sample", "fn": self.fn})
        return jnp.sum(transform.log_abs_det_jacobian(self.free, self.value))


class LogDensity(NamedTuple):
    """The untempered parts of a log density, each scaled to all the data."""

    log_likelihood: jax.Array
    log_prior: jax.Array
    log_jacobian: jax.Array


def terms_of(trace: Trace, position: Position) -> dict[str, Term]:
    """The sample sites of a trace that was run at ``position``."""
    return {
        name: Term(
            site["fn"],
            site["value"],
            1.0 if site["scale"] is None else site["scale"],
            position.get(name),
        )
        for name, site in trace.items()
        if site["type"] == "sample"
    }
