"""Sites that have more entries than they had in the fit: new groups, and later steps."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.enumeration.factors import STEP
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import draw, stackable, unwrap
from numpyro_bnn._src.model.families.batches import rearranged
from numpyro_bnn._src.model.families.continuation import continued, corner
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tracing import bijector
from numpyro_bnn._src.types import Message


def extended(site: Message, known: jax.Array, shape: tuple[int, ...] | None = None) -> jax.Array:
    """A site's value whose first entries are known, and whose others are drawn given those.

    Args:
        site: The message of the site, or of one step of it in a `scan`.
        known: The first entries, for all the steps.
        shape: If ``known`` is unconstrained, the shape of its constrained value.
    """
    fn, step = site["fn"].expand_by(site["kwargs"]["sample_shape"]), site["infer"].get(STEP)
    if step is not None:
        is_known, known = step < len(known), jnp.asarray(known)[jnp.minimum(step, len(known) - 1)]
    if shape is not None:
        transform = bijector(site)
        free = jnp.zeros(transform.inverse_shape(fn.shape())).at[corner(known.shape)].set(known)
        known = transform(free)[corner(shape[step is not None :])]
    try:
        value = known if known.shape == fn.shape() else continued(fn, known, numpyro.prng_key())
    except NotImplementedError as error:
        raise ModelError(
            f"Site {site['name']!r} cannot be extended: {error}. Give each group or step a "
            "distribution of its own, in a plate or a `scan`."
        ) from None
    return value if step is None else jnp.where(is_known, value, draw(fn, numpyro.prng_key()))


def with_future(site: Message) -> jax.Array | None:
    """An observed site's value with the steps that it lacks. A `scan` draws those itself."""
    value, shape = site["value"], site["fn"].shape()
    is_whole = jnp.ndim(value) != len(shape) or all(map(int.__ge__, jnp.shape(value), shape))
    return None if is_whole or STEP in site["infer"] else extended(site, value)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Future:
    """What a forecast keeps, and what it gives.

    Attributes:
        history: The training values of the observed sites to which the call gives none.
        axis: The axis of the predicted site's steps.
        start: The first step that is given.
        has_density: Whether those steps are given as distributions, and not only as values.
    """

    history: dict[str, Any]
    axis: int = field(metadata={"static": True})
    start: int = field(metadata={"static": True})
    has_density: bool = field(default=True, metadata={"static": True})

    def of_value(self, value: jax.Array) -> jax.Array:
        """The steps past the history."""
        return (
            jax.lax.slice_in_dim(value, self.start, None, axis=self.axis) if self.start else value
        )

    def of_site(self, site: Message) -> dist.Distribution:
        """The distribution of each of those steps, given the path that has been drawn before it.

        Raises:
            NotImplementedError: The site's distribution cannot be split into steps.
        """
        if not self.has_density:
            return dist.Delta(self.of_value(jnp.asarray(site["value"], float)))
        base, shape = unwrap(site["fn"]), jnp.shape(site["value"])
        shape = shape[: len(shape) - base.event_dim]
        if self.start and self.axis >= len(shape):
            raise NotImplementedError
        return stackable(rearranged(self.of_value, base, shape))


def by_row(target: Target, names: Collection[str]) -> list[str]:
    """Those of the named sites that have a value for each row of the data, or for each step."""
    size = rows.count_rows(target.call, target.structure)
    sites = [target.structure.by_name[name] for name in names]
    if not any(size in site.shape or site.is_scanned for site in sites):
        return []
    sets = [x for x in rows.row_sets(target.call, target.structure) if x.size == size]
    return [
        site.name
        for site in sites
        if (site.is_enumerated and site.is_scanned)
        or any(site.name in x.resized or set(site.plates) & set(x.plates) for x in sets)
        if size in site.shape or site.is_enumerated
    ]
