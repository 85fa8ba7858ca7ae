"""The distributions that are left when a model's enumerated sites are summed out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_bnn._src.model.enumeration import elimination
from numpyro_bnn._src.model.enumeration.elimination import Factor
from numpyro_bnn._src.model.enumeration.factors import (
    Reader,
    Rerun,
    batch_shape,
    check_chains,
    read_sites,
)
from numpyro_bnn._src.model.enumeration.tables import Table
from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL, base_support, mask_of, unwrap
from numpyro_bnn._src.model.families.batches import rearranged
from numpyro_bnn._src.types import Message, Trace

KEY = "enumeration"  # Under this, the message of each enumerated site holds the `Enumeration`.


@dataclass(frozen=True)
class Enumeration:
    """The sites of one run that depend on enumerated sites.

    Attributes:
        readers: Those sites, with the enumerated ones.
        factors: Their log densities.
        sites: Their messages in an ordinary run.
    """

    readers: Mapping[str, Reader]
    factors: list[Factor]
    sites: Mapping[str, Message]

    def ignoring(self, names: Collection[str]) -> "Enumeration":
        """The same, but the values of the named sites say nothing of the classes."""

        def blank(x: Factor) -> Factor:
            return replace(x, table=Table(jnp.zeros_like(x.table.values), x.table.names))

        factors = [blank(x) if x.name in names and not x.is_prior else x for x in self.factors]
        return replace(self, factors=factors)

    def is_local(self, name: str) -> bool:
        """Whether each entry of a site has classes of its own, which no other entry shares."""
        chained = any(x.before for x in elimination.levels(self.factors))
        plates = self.readers[name].plates
        return not chained and all(x.plates == plates for x in self.factors if x.is_prior)

    def mixtures(self, weights: Mapping[str, Table]) -> dict[str, Any]:
        """Each site's distribution, given log weights for the classes that it reads."""
        factors = {x.name: x for x in self.factors}
        return {name: self._mixture(factors[name], x) for name, x in weights.items()}

    def _mixture(self, factor: Factor, weights: Table) -> Any:
        reader, site = self.readers[factor.name], self.sites[factor.name]
        shape, fn = batch_shape(site), site["fn"]
        logits = reader.by_class(weights.along(factor.table.names), shape)
        if isinstance(unwrap(fn), dist.Unit):
            terms = logits + reader.components(shape).log_factor
            mixture = dist.Unit(jax.nn.logsumexp(terms, -1))
        else:
            mixture = _mixed(logits, reader.components(shape))
        if (mask := mask_of(fn)) is None:
            return mixture
        own = fn.event_dim - unwrap(fn).event_dim
        mask = jnp.broadcast_to(mask, shape + fn.event_shape[:own])
        return mixture.mask(mask.any(tuple(range(len(shape), mask.ndim))))

    def class_distributions(self) -> dict[str, Any]:
        """The posterior distribution of each entry of each enumerated site."""
        found = {}
        for name, probs in elimination.class_probs(self.factors).items():
            site, logits = self.sites[name], elimination.logarithm(Table(probs)).values
            logits = jnp.moveaxis(logits, 0, -1).reshape(*batch_shape(site), -1)
            found[name] = over_classes(site["fn"], logits)
        return found

    def draw(self, rng_key: jax.Array) -> dict[str, jax.Array]:
        """One joint draw of the enumerated sites from their posterior."""
        drawn = elimination.draw_classes(self.factors, rng_key)
        return {name: x.reshape(batch_shape(self.sites[name])) for name, x in drawn.items()}


def over_classes(like: dist.Distribution, logits: jax.Array) -> dist.Distribution:
    """A Categorical with these logits, or the same as a Bernoulli if ``like`` is one."""
    if isinstance(unwrap(like), BERNOULLI):
        return dist.BernoulliLogits(logits[..., 1] - logits[..., 0])
    return dist.CategoricalLogits(logits)


def _mixed(logits: jax.Array, components: Any) -> dist.Distribution:
    if isinstance(components, CATEGORICAL + BERNOULLI):  # A mixture of these is one of them.
        own = components.logits
        own = own if isinstance(components, CATEGORICAL) else jnp.stack([0 * own, own], -1)
        terms = logits[..., None] + jax.nn.log_softmax(own)
        return over_classes(components, jax.nn.logsumexp(terms, -2))
    mixing, axis = dist.CategoricalLogits(logits), logits.ndim - 1
    if isinstance(base_support(components), constraints.ParameterFreeConstraint):
        return dist.MixtureSameFamily(mixing, components)
    parts = [
        rearranged(lambda x, k=k: jnp.take(x, k, axis), components, logits.shape)
        for k in range(logits.shape[-1])
    ]
    return dist.MixtureGeneral(mixing, parts, validate_args=False)


def summed_out(
    trace: Trace, sizes: Mapping[str, int], chosen: Collection[str], rerun: Rerun
) -> Trace:
    """The trace in which each site that reads an enumerated one is a mixture over its classes.

    Its weights are given everything before it, so the product of all is the summed-out density.
    The arguments are those of `read_sites`.
    """
    readers = read_sites(trace, sizes, chosen, rerun)
    factors = [reader.factor() for reader in readers.values()]
    check_chains(factors)
    found = Enumeration(readers, factors, {name: trace[name] for name in readers})
    mixtures = found.mixtures(elimination.conditionals(factors))
    changes = {name: {"fn": fn} for name, fn in mixtures.items()} | {n: {KEY: found} for n in sizes}
    return {name: site | changes.get(name, {}) for name, site in trace.items()}
