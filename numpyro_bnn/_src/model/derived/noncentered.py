"""Coordinates in which the sites of a hierarchy are non-centred as far as that helps.

Let a site's prior have the location m and the scale s, where s depends on other latent sites. Take
all else that reads the site to be the Gaussian factor exp(b x - h x^2 / 2). Given m and s, the site
then has the variance v = 1 / (1 / s^2 + h) and the mean m + v (b - h m), and its coordinate is its
value standardised by those. With no data that is the non-centred form, and with much data the
centred one. In a conjugate hierarchy the coordinate is independent of m and s.

A model may be written non-centred, as a site times scales. The factor is then that of the product,
so such a site is centred again where its data is strong.

References:
    Papaspiliopoulos, Roberts and Sköld (2007), "A General Framework for the Parametrization of
    Hierarchical Models".
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from numpyro_bnn._src.jaxpr.interpret import Values, evaluate
from numpyro_bnn._src.jaxpr.queries import dependence, multiplied
from numpyro_bnn._src.model.density import Term
from numpyro_bnn._src.model.derived.rescaled import LOCATION_SCALE
from numpyro_bnn._src.model.enumeration.factors import STEP
from numpyro_bnn._src.model.families import unwrap, with_base
from numpyro_bnn._src.model.target import Target, position_shapes
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.types import Message, Position

_SHIFTABLE = (*LOCATION_SCALE, dist.MultivariateNormal)
_FAMILIES = (*_SHIFTABLE, dist.LogNormal, dist.GaussianRandomWalk)
_FARTHEST = 3.0  # How many of its own standard deviations a factor may lie from the draws.


class Evidence(NamedTuple):
    """The Gaussian factor of each entry of a site. For a random walk it is that of each step."""

    precision: Any  # h
    shift: Any  # b


def _products(
    target: Target, position: Position, names: Iterable[str], scales: Iterable[str]
) -> tuple[Any, dict[str, Any]]:
    """The energy's program, with the variable of each named site that ``scales`` multiply."""
    closed = jax.make_jaxpr(target.energy)(position)
    inputs = dict(zip(sorted(position), closed.jaxpr.invars, strict=True))
    allowed = [inputs[name] for name in scales]
    found = {name: multiplied(closed.jaxpr, inputs[name], allowed) for name in names}
    return closed, {name: var for name, var in found.items() if var is not inputs[name]}


def _prior(fn: dist.Distribution) -> tuple[Any, Any]:
    """The location, and the scale or its Cholesky factor."""
    base = unwrap(fn)
    if isinstance(base, dist.GaussianRandomWalk):
        return 0.0, jnp.expand_dims(base.scale, -1)
    return base.loc, base.scale_tril if isinstance(base, dist.MultivariateNormal) else base.scale


class _Conditional:
    """The Gaussian of a site's offset from its prior's location, in units of its prior's scale."""

    def __init__(self, fn: dist.Distribution, evidence: Evidence, width: Any) -> None:
        self.loc, scale = _prior(fn)
        self.is_walk = isinstance(unwrap(fn), dist.GaussianRandomWalk)
        self.is_vector = isinstance(unwrap(fn), dist.MultivariateNormal)
        precision, pull = evidence.precision, evidence.shift - evidence.precision * self.loc
        if self.is_vector:
            self.scale = scale = jnp.broadcast_to(width * scale, (*pull.shape, pull.shape[-1]))
            inner = jnp.eye(pull.shape[-1]) + scale.mT @ (precision[..., None] * scale)
            self.root = jnp.linalg.cholesky(inner).mT
            self.mean = self._solve(self.root.mT, jnp.matvec(scale.mT, pull), lower=True)
            scale, root = (jnp.diagonal(x, axis1=-2, axis2=-1) for x in (scale, self.root))
        else:
            self.scale = scale = width * scale
            self.root = root = jnp.sqrt(1 + precision * scale**2)
            self.mean = scale * pull / root
        self.log_det = jnp.sum(jnp.log(scale) - jnp.log(root))

    def _solve(self, matrix: Any, x: Any, lower: bool) -> jax.Array:
        if not self.is_vector:
            return x / matrix
        return solve_triangular(matrix, x[..., None], lower=lower)[..., 0]

    def _times(self, matrix: Any, x: Any) -> jax.Array:
        return jnp.matvec(matrix, x) if self.is_vector else matrix * x

    def offset(self, coordinate: jax.Array) -> jax.Array:
        """The site's unconstrained value less the location."""
        offset = self._times(self.scale, self._solve(self.root, self.mean + coordinate, False))
        return jnp.cumsum(offset, -1) if self.is_walk else offset

    def coordinate(self, free: jax.Array) -> jax.Array:
        """The inverse, from the unconstrained value."""
        offset = jnp.diff(free, prepend=0.0) if self.is_walk else free - self.loc
        return self._times(self.root, self._solve(self.scale, offset, True)) - self.mean


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class _WithOffsets(Target):
    """A target that is told each offset, which rounding would lose beside a large location."""

    offsets: Position = field(default_factory=dict)

    def terms_under(self, *args: Any) -> dict[str, Term]:
        terms = super().terms_under(*args)
        for name, offset in self.offsets.items():
            if type(base := copy.copy(unwrap(terms[name].fn))) in _SHIFTABLE:
                base.loc = jnp.zeros_like(base.loc)
                terms[name] = terms[name]._replace(fn=with_base(terms[name].fn, base), value=offset)
        return terms


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Noncentered:
    """These coordinates for some sites. Every other site keeps its unconstrained value.

    Attributes:
        evidence: The factor of each of those sites.
        standard: Those among them that have a fixed prior, and that the model multiplies by scales.
        scales: The sites from which it may compute those.
    """

    evidence: dict[str, Evidence]
    standard: tuple[str, ...] = field(metadata={"static": True})
    scales: tuple[str, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, target: Target) -> "Noncentered":
        """The fully non-centred form of each site that has a latent scale."""
        sites = [target.structure.by_name[name] for name in target.layout.names]
        usable = [s for s in sites if s.family in _FAMILIES]
        usable = [s for s in usable if not (s.masked or s.process or s.is_reversed)]

        def priors(position: Position) -> dict[Any, Any]:
            terms = target.terms(position)
            return {(s.name, i): _prior(terms[s.name].fn)[i] for s in usable for i in (0, 1)}

        shapes = position_shapes(target)
        moves = dependence(priors, shapes) if usable else {}
        names = [site.name for site in usable if moves[site.name, 1]]
        scales = tuple(s.name for s in sites if s.support == "positive" and s.name not in names)
        plain = [s.name for s in usable if s.family in LOCATION_SCALE and not moves[s.name, 0]]
        plain = [name for name in plain if name not in names]
        standard = tuple(_products(target, shapes, plain, scales)[1]) if scales and plain else ()
        zeros = target.layout.unravel(np.zeros(target.layout.size, jnp.result_type(float)))
        return cls({n: Evidence(zeros[n], zeros[n]) for n in (*names, *standard)}, standard, scales)

    def _multipliers(self, target: Target, position: Position) -> Position:
        """What each standard site is multiplied by. It depends on no site that is transformed."""
        if not self.standard:
            return {}
        closed, found = _products(target, position, self.standard, self.scales)
        ones = position | {name: jnp.ones_like(position[name]) for name in self.standard}
        last: list[Values] = []
        evaluate(closed, jax.tree.leaves(ones), lambda _, values: last.append(values))
        return {name: last[-1][var] for name, var in found.items()}

    def _given(self, target: Target, position: Position) -> dict[str, _Conditional]:
        """Each site's Gaussian at a position."""
        terms, width = target.terms(position), jnp.sqrt(target.prior_temperature)
        evidence = self.evidence | {
            name: Evidence(x**2 * self.evidence[name].precision, x * self.evidence[name].shift)
            for name, x in self._multipliers(target, position).items()
        }
        return {name: _Conditional(terms[name].fn, x, width) for name, x in evidence.items()}

    def centered(
        self, target: Target, coordinates: Position, nudges: Position | None = None
    ) -> tuple[Position, Position, Any]:
        """The position, the offsets of these sites, and the log determinant of the map.

        Args:
            target: The model.
            coordinates: Where it is run.
            nudges: What is added to each offset, for a derivative in it.
        """
        total: Any = 0.0
        fixed = self._given(target, coordinates) if self.standard else {}
        for name in self.standard:
            offset = fixed[name].offset(coordinates[name]) + (nudges[name] if nudges else 0.0)
            coordinates = coordinates | {name: fixed[name].loc + offset}
            total += fixed[name].log_det
        if not (names := [name for name in self.evidence if name not in self.standard]):
            return coordinates, {}, total
        others = constraining(target.params | coordinates)
        width = jnp.sqrt(target.prior_temperature)

        def choose(site: Message) -> Any:
            if site["type"] != "sample" or (name := site["name"]) not in names:
                return others(site)
            own: Any = self.evidence[name], coordinates[name], nudges and nudges[name]
            if (step := site["infer"].get(STEP)) is not None:
                own = jax.tree.map(lambda x: jnp.asarray(x)[step], own)
            given = _Conditional(site["fn"], own[0], width)
            offset = given.offset(own[1]) + (own[2] if nudges else 0.0)
            numpyro.deterministic(f"<{name}>", (given.loc + offset, offset, given.log_det))
            return constraining({name: given.loc + offset})(site)

        trace = run(replace(target.call, enumerates=False), choose)
        noted = {key.rpartition("<")[2]: x for key, x in trace.items()}  # `scope` adds a prefix.
        found = {name: noted[f"{name}>"]["value"] for name in names}
        free, offsets, log_dets = ({name: x[i] for name, x in found.items()} for i in range(3))
        return coordinates | free, offsets, sum(map(jnp.sum, log_dets.values()), total)

    def coordinates(self, target: Target, position: Position) -> Position:
        """The inverse of `centered`."""
        given = self._given(target, position) if self.evidence else {}
        return position | {name: x.coordinate(position[name]) for name, x in given.items()}

    def energy(self, target: Target, coordinates: Position, nudges: Position | None = None) -> Any:
        """The target's energy in these coordinates."""
        position, offsets, log_det = self.centered(target, coordinates, nudges)
        own = {x.name: getattr(target, x.name) for x in fields(target)}
        return _WithOffsets(**own, offsets=offsets).energy(position) - log_det

    def pulls(self, target: Target, position: Position) -> dict[str, tuple[jax.Array, jax.Array]]:
        """For each site, its entries or steps, and the gradient in them of all but its prior."""
        coordinates, terms = self.coordinates(target, position), target.terms(position)
        scales = self._multipliers(target, position)
        nudges = {name: jnp.zeros_like(position[name]) for name in self.evidence}
        whole, found = jax.grad(lambda x: -self.energy(target, coordinates, x))(nudges), {}
        for name, gradient in whole.items():
            term, free = terms[name], position[name]

            def prior(free: jax.Array, name: str = name, term: Term = term) -> jax.Array:
                value = constraining({name: free})({"type": "sample", "name": name, "fn": term.fn})
                moved = term._replace(value=value, free=free)
                return target.power(name) * moved.total() + moved.log_jacobian()

            gradient -= jax.grad(prior)(free)
            if isinstance(unwrap(term.fn), dist.GaussianRandomWalk):
                gradient = jax.lax.cumsum(gradient, free.ndim - 1, reverse=True)
                free = jnp.diff(free, prepend=0.0)
            found[name] = free * scales.get(name, 1), gradient / scales.get(name, 1)
        return found

    def fitted_to(self, pulls: dict[str, tuple[np.ndarray, np.ndarray]]) -> "Noncentered":
        """Fits each factor to the `pulls` of some draws, by least squares."""
        evidence = {}
        for name, (values, gradients) in pulls.items():
            x, g = np.asarray(values, float), np.asarray(gradients, float)
            with np.errstate(all="ignore"):
                slope = np.mean((x - x.mean(0)) * g, axis=0) / x.var(0)
            precision = np.maximum(np.nan_to_num(-slope, posinf=0, neginf=0), 0)
            limit = _FARTHEST * np.sqrt(precision)
            shift = precision * x.mean(0) + np.clip(np.nan_to_num(g.mean(0)), -limit, limit)
            evidence[name] = Evidence(*(np.asarray(a, values.dtype) for a in (precision, shift)))
        return replace(self, evidence=evidence)
