"""Predicting on more rows than were asked for, so that most calls meet compiled code."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.jaxpr.coupling import Reads, row_dependence
from numpyro_bnn._src.jaxpr.queries import multiplications
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.derived.padded import with_copies
from numpyro_bnn._src.model.sites import Site, inspect_call
from numpyro_bnn._src.posterior.evaluation import chunks
from numpyro_bnn._src.posterior.evaluation.forward import Forward
from numpyro_bnn._src.posterior.evaluation.mapping import Mapped, program_of
from numpyro_bnn._src.posterior.members import MemberDraws, as_member, distributions
from numpyro_bnn._src.runtime.compiled import signature

_MOST_WASTE = 1e10  # Multiplications on padding, over all the draws. More outlast a compile.


def padded_distributions(
    parts: list[MemberDraws], forward: Forward, site: Site, linearize: bool | None
) -> Any:
    """`distributions` by way of a padded number of rows; None unless no row reads another."""
    size, member = site.shape[0] if site.shape else 0, parts[0].posterior
    names, length = forward.call.of_length(size), chunks.padded_length(size)
    if not names or length == size or forward.call.sources:
        return None
    target, count = member.target, sum(part.num_samples for part in parts)
    sizes = tuple((name, length if old == size else old) for name, old in forward.sizes)

    def longer(fingerprint: Any = None) -> Forward:
        call = replace(with_copies(forward.call, names, length), fingerprint=fingerprint)
        return replace(forward, call=call, sizes=sizes)

    def fingerprint(call: Call) -> Any:
        optional = target.structure.names("observed")
        return inspect_call(call, dict(sizes), forward.fresh, optional).call.fingerprint

    def mapped(own: Forward) -> Mapped:
        return as_member(own, member, linearize).each_distribution((site.name,))

    def verdict() -> tuple[Any, Any] | None:
        try:
            call = longer().call
            key = signature(call), sizes, forward.fresh
            found = target.memo.recall_trace(key, partial(fingerprint, call))
            return (found, own.plan) if _pays(own, mapped(longer(found)), size, count) else None
        except Exception:  # The model's own code may raise anything on other rows.
            return None

    own = mapped(forward)
    found = target.memo.recall_trace((signature(own.subject), site.name, count), verdict)
    if found is None:
        return None
    leaves = jax.tree.leaves(distributions(parts, longer(found[0]), site, linearize))
    pairs = zip(leaves, found[1].outputs, strict=True)
    cut = [np.asarray(x)[(slice(None), *map(slice, like.shape))] for x, like in pairs]
    return found[1].tree.unflatten(cut)[site.name]


def _pays(own: Mapped, longer: Mapped, size: int, count: int) -> bool:
    """Whether the longer map gives the same rows first, and soon."""
    if longer.plan.rows or not chunks.is_small(count * longer.plan.numbers // 2):
        return False
    first, second = (program_of(x.fn, x.subject, x.sites).nested for x in (own, longer))
    waste = count * (multiplications(second.jaxpr) - multiplications(first.jaxpr))
    reads = (x.reads for x in row_dependence(first, second, size))
    return waste <= _MOST_WASTE and max(reads, default=Reads.UNKNOWN) <= Reads.OWN_ROW
