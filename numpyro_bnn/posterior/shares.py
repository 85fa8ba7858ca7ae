"""A posterior's draws by member: each has its own ``param`` sites and its own linearisation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from numpyro_bnn.core.options import as_key, check_count
from numpyro_bnn.posterior.chunks import Positions, collect, shifted
from numpyro_bnn.posterior.forward import Forward

if TYPE_CHECKING:
    from numpyro_bnn.posterior.posterior import Posterior


def linearization_center(posterior: Posterior, linearize: bool | None = None) -> Any:
    """The flat position around which predictions are linearised, or None if they are not."""
    if not (posterior.kind == "laplace" if linearize is None else linearize):
        return None
    return posterior.distribution.mean


def as_member(forward: Forward, member: Posterior, linearize: bool | None = None) -> Forward:
    """``forward`` with a member's ``param`` sites and centre."""
    center = linearization_center(member, linearize)
    return replace(forward, params=member.target.params, center=center)


class Share(NamedTuple):
    """The part of a posterior's draws that comes from one member, or else all of them."""

    posterior: Posterior
    rng_key: jax.Array
    num_samples: int

    def draw(self, forward: Forward, linearize: bool | None = None) -> tuple[Forward, Any, Any]:
        """``forward`` as the member's, all of its positions in one array, and a key."""
        posterior, (draw_key, forward_key) = self.posterior, jax.random.split(self.rng_key)
        own = as_member(forward, posterior, linearize)
        return own, posterior.sample_unconstrained(draw_key, self.num_samples), forward_key

    def lazily(self, forward: Forward, linearize: bool | None = None) -> tuple[Forward, Any, Any]:
        """As `draw`, with the same positions as `Positions`."""
        posterior, (draw_key, forward_key) = self.posterior, jax.random.split(self.rng_key)
        vectors = Positions.drawn(posterior.distribution, draw_key, self.num_samples)
        return as_member(forward, posterior, linearize), vectors, forward_key


def split_count(posterior: Posterior, num_samples: int | None) -> tuple[tuple[Posterior, ...], int]:
    """The posteriors that share at least ``num_samples`` draws, and how many each gives."""
    check_count("num_samples", num_samples, optional=True)
    members = posterior.members if posterior.kind == "ensemble" else (posterior,)
    return members, -(-int(num_samples or posterior.default_num_samples) // len(members))


def shares(posterior: Posterior, rng_key: jax.Array, num_samples: int | None) -> list[Share]:
    """Splits at least ``num_samples`` draws equally, since members may need their own models."""
    (members, each), rng_key = split_count(posterior, num_samples), as_key(rng_key)
    if posterior.kind != "ensemble":
        return [Share(posterior, rng_key, each)]
    return [Share(x, jax.random.fold_in(rng_key, i), each) for i, x in enumerate(members)]


def distributions(parts: list[Share], forward: Forward, name: str, linearize: bool | None) -> Any:
    """A site's distributions under the draws of all the shares, in their order."""

    def chunks() -> Iterator[tuple[slice, Any]]:
        for i, share in enumerate(parts):
            own, vectors, rng_key = share.lazily(forward, linearize)
            for span, found in own.each_distribution((name,)).by_chunks(vectors, rng_key):
                yield shifted(span, i * share.num_samples), found[name]

    return collect(chunks(), len(parts) * parts[0].num_samples)
