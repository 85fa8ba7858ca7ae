"""A posterior's draws by member: each has its own ``param`` sites and its own linearisation."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from numpyro_bnn._src.distributions import Gaussian
from numpyro_bnn._src.model.derived.statistics import has_statistics
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.options import as_key, check_count, chosen_names
from numpyro_bnn._src.posterior.base import BasePosterior
from numpyro_bnn._src.posterior.evaluation import streaming
from numpyro_bnn._src.posterior.evaluation.chunks import Positions, is_small, keys_of, part_of
from numpyro_bnn._src.posterior.evaluation.forward import Forward, on_training_data
from numpyro_bnn._src.posterior.evaluation.mapping import stack
from numpyro_bnn._src.runtime.devices import to_host
from numpyro_bnn._src.runtime.noise import fold_in, split


def linearization_center(posterior: BasePosterior, linearize: bool | None = None) -> Any:
    """The flat position around which predictions are linearised, or None if they are not."""
    if not (posterior.record.is_linearized if linearize is None else linearize):
        return None
    return posterior.distribution.mean


def as_member(forward: Forward, member: BasePosterior, linearize: bool | None = None) -> Forward:
    """``forward`` with a member's ``param`` sites, centre and statistics."""
    center = linearization_center(member, linearize)
    is_own = center is None and not member.record.is_point and has_statistics(member.target)
    training = member.target if is_own else None
    return replace(forward, params=member.target.params, center=center, training=training)


P = TypeVar("P", bound=BasePosterior)


class MemberDraws(NamedTuple, Generic[P]):
    """The part of a posterior's draws that comes from one member, or else all of them."""

    posterior: P
    rng_key: jax.Array
    num_samples: int

    def draw(self, forward: Forward, linearize: bool | None = None) -> tuple[Forward, Any, Any]:
        """``forward`` as the member's, all of its positions in one array, and a key."""
        posterior, (draw_key, forward_key) = self.posterior, split(self.rng_key, 2)
        own = as_member(forward, posterior, linearize)
        return own, posterior.sample_unconstrained(draw_key, self.num_samples), forward_key

    def lazily(self, forward: Forward, linearize: bool | None = None) -> tuple[Forward, Any, Any]:
        """As `draw`, with the same positions as `Positions`."""
        (posterior, rng_key, count), memo = self, self.posterior.target.memo
        held, words = posterior.distribution, to_host(rng_key).tobytes()
        old, asked, drawn = memo.get("positions", (None, None, None))
        if old is not held or asked != (words, count):
            draw_key, forward_key = split(rng_key, 2)
            drawn = Positions.drawn(held, draw_key, count), forward_key
            if is_small(count * held.size):  # A server predicts under one key again and again.
                drawn = Positions.of(jax.device_put(drawn[0][:])), forward_key
                memo["positions"] = held, (words, count), drawn
        return as_member(forward, posterior, linearize), drawn[0], drawn[1]

    def for_sites(
        self, forward: Forward, sites: Iterable[Site], linearize: bool | None = None
    ) -> tuple[Forward, Any, Any]:
        """As `lazily`, with the sites of no variance moved from the positions to ``forward``.

        The draws then share all that only those sites determine, such as the features under a last
        layer. That needs normal or class ``sites``: others may be linearised layer by layer.
        """
        own, vectors, rng_key = self.lazily(forward, linearize)
        held = self.posterior.distribution
        is_plain = all(site.family in streaming.FAMILIES for site in sites)
        if not (isinstance(held, Gaussian) and held.fixed and is_plain):
            return own, vectors, rng_key
        varied = own.layout.select(set(own.layout.names) - set(held.fixed))
        indices, mean = own.layout.indices(varied.names), np.asarray(held.mean)
        fixed = {name: x for name, x in own.layout.unravel(mean).items() if name in held.fixed}
        fixed, center = jax.device_put((fixed, None if own.center is None else mean[indices]))
        own = replace(own, params=own.params | fixed, center=center, layout=varied)
        return own, vectors.columns(indices), rng_key


def _mixes(posterior: BasePosterior) -> bool:
    return posterior.record.is_ensemble and bool(posterior.members)


def split_count(posterior: P, num_samples: int | None) -> tuple[tuple[P, ...], int]:
    """The posteriors that share at least ``num_samples`` draws, and how many each gives."""
    check_count("num_samples", num_samples, optional=True)
    members: tuple[Any, ...] = posterior.members if _mixes(posterior) else (posterior,)
    return members, -(-int(num_samples or posterior.default_num_samples) // len(members))


def shares(posterior: P, rng_key: jax.Array, num_samples: int | None) -> list[MemberDraws[P]]:
    """Splits at least ``num_samples`` draws equally, since members may need their own models."""
    (members, each), rng_key = split_count(posterior, num_samples), as_key(rng_key)
    if not _mixes(posterior):
        return [MemberDraws(posterior, rng_key, each)]
    return [MemberDraws(x, fold_in(rng_key, i), each) for i, x in enumerate(members)]


def distributions(
    parts: list[MemberDraws], forward: Forward, site: Site, linearize: bool | None
) -> Any:
    """A site's distributions under the draws of all the shares, in their order."""
    name, count = site.name, parts[0].num_samples

    @functools.lru_cache(maxsize=1)
    def job(index: int) -> Any:
        own, vectors, rng_key = parts[index].for_sites(forward, [site], linearize)
        places = slice(index * count, (index + 1) * count)
        return own.each_distribution((name,)), vectors, rng_key, places

    def draw(number: int) -> Any:
        (mapped, vectors, rng_key, _), span = (
            job(number // count),
            slice(i := number % count, i + 1),
        )
        return mapped(part_of(vectors, span), keys_of(rng_key, count, span))[name]

    total = len(parts) * count
    if site.family in streaming.FAMILIES and streaming.is_large(total * job(0)[0].plan.num_bytes):
        return streaming.streamed(draw, total, f"the site {name!r}")
    return stack(map(job, range(len(parts))), total)[name]


def sample_sites(
    posterior: BasePosterior, rng_key: jax.Array, num_samples: int, sites: Collection[str] | None
) -> dict[str, Any]:
    """See `Posterior.sample`. Members that have their own ``param`` sites take turns."""
    check_count("num_samples", num_samples)
    target, rng_key, num_samples = posterior.target, as_key(rng_key), int(num_samples)
    arrays = [name for name, x in target.params.items() if hasattr(x, "shape")]
    valid = (*target.structure.names("latent", "deterministic"), *arrays)
    names, forward = chosen_names("sites", sites, valid), on_training_data(target)
    each = as_member(forward, posterior, False).each_value(names)
    each.check(num_samples, "name the `sites` that you need")
    takes_turns = _mixes(posterior) and target.params
    parts = [MemberDraws(posterior, rng_key, num_samples)]
    parts = shares(posterior, rng_key, num_samples) if takes_turns else parts

    def job(index: int) -> Any:
        member, key, count = parts[index]
        own = as_member(forward, member, False).each_value(names) if takes_turns else each
        vectors = Positions.drawn(member.distribution, key, count)
        return own, vectors, key, slice(index, None, len(parts))

    values = stack(map(job, range(len(parts))), len(parts) * parts[0].num_samples)
    place: Any = jax.device_put if is_small(num_samples * each.plan.numbers) else np.asarray
    return {
        n: jax.tree.map(lambda x: place(part_of(x, slice(0, num_samples))), values[n])
        for n in names
    }
