"""A posterior's draws by member: each has its own ``param`` sites and its own linearisation."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from numpyro_bnn.core.options import as_key, check_count
from numpyro_bnn.posterior.forward import Forward

if TYPE_CHECKING:
    from numpyro_bnn.posterior.posterior import Posterior


def linearization_center(posterior: Posterior, linearize: bool | None = None) -> Any:
    """The flat position around which predictions are linearised, or None if they are not."""
    if not (posterior.kind == "laplace" if linearize is None else linearize):
        return None
    return posterior.distribution.mean


class Share(NamedTuple):
    """The part of a posterior's draws that comes from one member, or else all of them."""

    posterior: Posterior
    rng_key: jax.Array
    num_samples: int

    def draw(self, forward: Forward, linearize: bool | None = None) -> tuple[Forward, Any, Any]:
        """``forward`` with the member's ``param`` sites and centre, its positions, and a key."""
        posterior, (draw_key, forward_key) = self.posterior, jax.random.split(self.rng_key)
        center = linearization_center(posterior, linearize)
        own = replace(forward, params=posterior.target.params, center=center)
        return own, posterior.sample_unconstrained(draw_key, self.num_samples), forward_key

    def distributions(self, forward: Forward, name: str, linearize: bool | None = None) -> Any:
        """A site's distributions under its draws."""
        own, vectors, rng_key = self.draw(forward, linearize)
        return own.distributions(vectors, rng_key, (name,))[name]


def shares(posterior: Posterior, rng_key: jax.Array, num_samples: int | None) -> list[Share]:
    """Splits at least ``num_samples`` draws equally, since members may need their own models."""
    check_count("num_samples", num_samples, optional=True)
    rng_key, count = as_key(rng_key), num_samples or posterior.default_num_samples
    if posterior.kind != "ensemble":
        return [Share(posterior, rng_key, count)]
    each = -(-count // len(posterior.members))
    return [Share(x, jax.random.fold_in(rng_key, i), each) for i, x in enumerate(posterior.members)]


def join(parts: list[Any]) -> Any:
    """Joins pytrees along their first axis."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *parts)
