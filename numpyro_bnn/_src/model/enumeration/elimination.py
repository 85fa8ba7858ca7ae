"""Variable elimination over plates and Markov chains, from the innermost plates outward.

NumPyro's own sum gives one number, with each site's scale inside it. Minibatches, temperatures,
curvature and LOO need a term for each row with its weight outside, which `conditionals` gives.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.model.enumeration.tables import IMPOSSIBLE, Table, added, chain_products

PREVIOUS = "_PREV_"  # NumPyro's prefix for a site one step earlier in a `scan`.
_RANGE = 40.0  # In nats. Float32 holds a probability this small with room to spare.


class Plate(NamedTuple):
    """A plate or a `scan`, with its axis counted from the end of a table."""

    name: str
    axis: int
    is_time: bool = False


@dataclass(frozen=True)
class Factor:
    """The log density of a site. That of an enumerated site has an axis of its own name."""

    name: str
    table: Table
    plates: frozenset[Plate]

    @property
    def is_prior(self) -> bool:
        """Whether it belongs to an enumerated site."""
        return self.name in self.table.names

    def beyond(self, plates: frozenset[Plate]) -> list[int]:
        """The axes of its other plates."""
        return [plate.axis for plate in self.plates - plates]


class Level(NamedTuple):
    """The enumerated sites that lie in the same plates.

    Attributes:
        sites: Their names.
        before: For those that the next step reads, the name under which it does.
    """

    plates: frozenset[Plate]
    sites: tuple[str, ...]
    before: dict[str, str]

    @property
    def names(self) -> set[str]:
        """All the names of axes that belong to it."""
        return {*self.sites, *self.before.values()}

    def chain(self, factors: Sequence[Factor]) -> tuple[Table, Table]:
        """`chain_products` of the factors that read it."""
        steps = added(x.table.total(x.beyond(self.plates)) for x in factors)
        return chain_products(steps.without(set(self.sites) - set(self.before)), self.before)


def levels(factors: Sequence[Factor]) -> Iterator[Level]:
    """The innermost first."""
    priors, read = [x for x in factors if x.is_prior], {n for x in factors for n in x.table.names}
    for plates in sorted(dict.fromkeys(x.plates for x in priors), key=len, reverse=True):
        sites = tuple(x.name for x in priors if x.plates == plates)
        yield Level(plates, sites, {n: PREVIOUS + n for n in sites if PREVIOUS + n in read})


def conditionals(factors: Sequence[Factor]) -> dict[str, Table]:
    """For each other site, the log probabilities of the classes that it reads, given all before it.

    By the chain rule, the mixtures with these weights multiply to the summed-out density.
    """
    pending, weights = {x.name: x for x in factors}, dict[str, Table]()
    for level in levels(factors):
        own = level.names
        members = [x for x in pending.values() if x.table.reads(own)]
        beliefs = [level.chain(members)[0]] if level.before else []
        for i, factor in enumerate(members):
            name, table, axes = factor.name, factor.table, factor.beyond(level.plates)
            read = own.intersection(table.names)
            near = [x for x in beliefs if x.reads(read)]
            if name in level.sites:
                belief = added([*near, pending.pop(name).table])
            else:
                belief, relative = added(near), table - table.greatest()
                found = (belief + relative.total_before(axes)) if axes else belief
                found = found.without(own - read).normalized(own)
                weights[name] = found + weights[name] if name in weights else found
                pending[name] = replace(factor, table=(found + table).without(own))
                belief += relative.total(axes)
            later = {n for x in members[i + 1 :] for n in x.table.names}
            beliefs = [*(x for x in beliefs if not x.reads(read)), belief.without(own - later)]
    parents = {x.name: set(x.table.names) for x in factors}
    return {name: x.without(set(x.names) - parents[name]) for name, x in weights.items()}


def log_total(factors: Sequence[Factor]) -> jax.Array:
    """The log density with every enumerated site summed out."""
    pending = list(factors)
    for level in levels(factors):
        members = [x for x in pending if x.table.reads(level.names)]
        pending = [x for x in pending if not x.table.reads(level.names)]
        if level.before:
            plates = frozenset(x for x in level.plates if not x.is_time)
            pending.append(Factor("", level.chain(members)[1], plates))
            continue
        tables = [x.table.total(x.beyond(level.plates)) for x in members]
        for name in level.sites:
            joined = added(x for x in tables if name in x.names).without([name])
            tables = [*(x for x in tables if name not in x.names), joined]
        pending += [Factor("", x, level.plates) for x in tables]
    return sum((x.table.values.sum() for x in pending), jnp.zeros(()))


def marginals(factors: Sequence[Factor]) -> dict[str, Table]:
    """The posterior probabilities of the classes in each factor: the gradient of `log_total`."""

    def total(values: list[jax.Array]) -> jax.Array:
        return log_total([_with(x, own) for x, own in zip(factors, values, strict=True)])

    found = jax.grad(total)([x.table.values for x in factors])
    return {x.name: Table(own, x.table.names) for x, own in zip(factors, found, strict=True)}


def given_the_others(factors: Sequence[Factor]) -> dict[str, Table]:
    """As `conditionals`, but each entry of a site is given all the other entries and sites."""
    clipped = [
        x if x.is_prior else _with(x, jnp.maximum((x.table - x.table.greatest()).values, -_RANGE))
        for x in factors
    ]
    found = marginals(clipped)
    return {
        x.name: (logarithm(found[x.name]) - x.table).normalized(x.table.names)
        for x in clipped
        if not x.is_prior
    }


def class_probs(factors: Sequence[Factor]) -> dict[str, jax.Array]:
    """The posterior probabilities of each enumerated site, with its classes on the first axis."""
    found = marginals(factors)
    return {
        x.name: found[x.name].values.sum([i for i, n in enumerate(x.table.names) if n != x.name])
        for x in factors
        if x.is_prior
    }


def draw_classes(factors: Sequence[Factor], rng_key: jax.Array) -> dict[str, jax.Array]:
    """One joint draw of all the enumerated sites from their posterior.

    Each round draws entries that are independent given those that are fixed so far. A chain is
    halved again and again, since one step cuts off what lies before it from what lies after.
    """
    priors = {x.name: x for x in factors if x.is_prior}
    shapes = {name: x.table.values.shape[len(x.table.names) :] for name, x in priors.items()}
    rounds = []
    for level in reversed(list(levels(factors))):
        steps = np.arange(1, shapes[level.sites[0]][0] + 1)
        strides = steps & -steps if level.before else np.ones_like(steps)
        rounds += [(n, strides == x) for x in np.unique(strides)[::-1] for n in level.sites]
    turns = {
        name: np.array([at if own == name else np.zeros(shape[0], bool) for own, at in rounds])
        for name, shape in shapes.items()
    }

    def fixed(factor: Factor, drawn: jax.Array) -> Factor:
        size = factor.table.values.shape[factor.table.names.index(factor.name)]
        is_other = (drawn >= 0) & ~jax.nn.one_hot(drawn, size, dtype=bool, axis=0)
        return replace(factor, table=factor.table + Table(is_other * IMPOSSIBLE, (factor.name,)))

    def one_round(drawn: dict[str, jax.Array], turn: tuple) -> tuple[dict[str, jax.Array], None]:
        probs = class_probs([fixed(x, drawn[x.name]) if x.is_prior else x for x in factors])
        new = {n: jax.random.categorical(turn[1], jnp.log(x), axis=0) for n, x in probs.items()}
        return {n: jnp.where(turn[0][n], x.T, drawn[n].T).T for n, x in new.items()}, None

    factors = [_with(x, jax.lax.stop_gradient(x.table.values)) for x in factors]
    start = {name: jnp.full(shape, -1, int) for name, shape in shapes.items()}
    return jax.lax.scan(one_round, start, (turns, jax.random.split(rng_key, len(rounds))))[0]


def logarithm(table: Table) -> Table:
    """That of probabilities, some of which may be zero."""
    return Table(
        jnp.log(jnp.maximum(table.values, jnp.finfo(table.values.dtype).tiny)), table.names
    )


def _with(factor: Factor, values: jax.Array) -> Factor:
    return replace(factor, table=Table(values, factor.table.names))
