"""`Messages`: the natural gradient of each factor of a mean field.

The model is run on a batch of points that stands for q. A conjugate site takes its two-point rule,
with signs from a folded Hadamard matrix, so that any product of up to three coordinates' statistics
averages to its exact expectation. A discrete site inside plates is summed over. Any other is drawn.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg

from numpyro_bnn._src.algorithms.vi.families import MeanField
from numpyro_bnn._src.algorithms.vi.families.mean_field import factor_at
from numpyro_bnn._src.algorithms.vi.families.plan import Plan, SitePlan
from numpyro_bnn._src.algorithms.vi.parts import Block, Estimate, Estimator, Q, View
from numpyro_bnn._src.distributions.factors.base import DirectionFn
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.runtime.compiled import compiled_for_one_run
from numpyro_bnn._src.runtime.noise import normal_like, subkey
from numpyro_bnn._src.types import Array, Position, PyTree

_IMPOSSIBLE = -1e10  # Stands for log 0 in a sum over classes, where it may meet a weight of 0.
_SAME = 5e-3  # In standard deviations: how far two messages of a conjugate site may differ.


class _Design(NamedTuple):
    """The runs that stand for q.

    Attributes:
        points: By site and run.
        probs: The class probabilities of the sites that are summed over.
        is_spread: Whether each site has a distribution here, and is not just at its mode.
        direction_fns: By site, what turns the gradients at the points into a natural gradient.
        entropy: That of q, scaled to all the rows.
    """

    points: Position
    probs: Position
    is_spread: dict[str, Any]
    direction_fns: dict[str, DirectionFn]
    entropy: jax.Array


@dataclass(frozen=True, kw_only=True)
class Messages(Estimator):
    """Exact expectations where the model is conditionally conjugate, and draws elsewhere.

    It serves `MeanField`. The conjugate sites are found by trial, since the update of such a site
    does not depend on its own factor.

    Args:
        num_samples: The least number of pairs of draws in a step, by default 4. It matters only if
            some site is not conjugate, and more then give a less noisy step.
    """

    num_samples: int = 4

    families = (MeanField,)

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples)

    def bind(self, family: MeanField, target: Target) -> MeanField:
        family = family.bind(target)
        if any(site.mode == "summed" for site in family.plan.sites) and not _adds_up(
            family.plan, target
        ):
            family = replace(family, plan=_without_sums(family.plan))
        sites = list(family.plan.sites)
        if any(site.mode == "exact" for site in sites):
            gaps = jax.device_get(_dependence_on_own_factor(family.plan, target))
            for i, site in enumerate(sites):
                if site.mode == "exact" and not gaps[i] <= _SAME:
                    sites[i] = replace(site, mode="sampled")
        for site in sites:
            if site.is_point and site.mode != "exact":
                raise ModelError(
                    f"Site {site.name!r} is not conjugate, or the model is too large to tell, so "
                    "its mode has no closed form. For a point estimate make it a `param` site."
                )
        plan = Plan(tuple(sites), family.plan.runs)
        if not plan.is_exact:
            plan = replace(
                plan, runs=max(plan.runs, 2 * 2 ** math.ceil(math.log2(self.num_samples)))
            )
        return replace(family, plan=plan)

    def __call__(self, family: MeanField, view: View, q: Q, baseline: PyTree = None) -> Estimate:
        plan, design = family.plan, _design(family.plan, view, q)
        with jax.default_matmul_precision("highest"):
            log_joint, (slopes, of_probs, params) = jax.value_and_grad(_expected, (3, 4, 5))(
                plan, view, design, design.points, design.probs, view.params
            )
        directions = {}
        for site in plan.sites:
            name, weight = site.name, _weight(view, site.name)
            if site.mode == "summed":
                directions[name] = of_probs[name] / weight
            elif site.mode == "flipped":
                directions[name] = _flips(plan, view, design, site) / weight
            else:
                directions[name] = design.direction_fns[name](-slopes[name] * plan.runs / weight)
        return Estimate(-log_joint - design.entropy, directions, None, optax.tree.scale(-1, params))

    def loss(self, family: MeanField, view: View, old: Q, new: Q) -> jax.Array:
        design = _design(family.plan, view, new)
        with jax.default_matmul_precision("highest"):
            log_joint = _expected(family.plan, view, design, *design[:2], view.params)
        return -log_joint - design.entropy


def _weight(view: View, name: str) -> float:
    batching = view.target.batching
    return batching.local_weight(name) if batching and view.batch is not None else 1.0


def _design(plan: Plan, view: View, q: Q) -> _Design:
    half = scipy.linalg.hadamard(plan.runs // 2)
    matrix, used = np.concatenate([half, -half]), 0
    points, probs, is_spread, direction_fns, entropy = {}, {}, {}, {}, jnp.zeros(())
    # Random flips leave what the design cannot integrate exactly unbiased.
    total = sum(math.prod(site.coupled_shape) for site in plan.sites if not site.classes)
    flips = jax.random.rademacher(view.rng_key, (total,), float)
    # XLA would compile the generator again into each of the many kernels that read the flips. It
    # ignores a barrier there, but never repeats a division.
    flips /= jnp.abs(flips)
    columns = flips * jnp.asarray(matrix)[:, np.arange(total) % len(half)]
    for i, site in enumerate(plan.sites):
        name, draw_key = site.name, subkey(view.rng_key, i)
        factor, is_spread[name] = q[name], view.block.sites[i] if site.is_point else True
        if site.classes:
            entropy += _weight(view, name) * factor.entropy()
            if site.mode == "summed":
                probs[name] = jnp.exp(factor.logits)
            else:
                points[name] = factor.sample(draw_key, plan.runs)
            continue
        center, size = factor.center(), math.prod(site.coupled_shape)
        signs = columns[:, used : used + size].reshape(plan.runs, *site.coupled_shape)
        signs = jnp.broadcast_to(signs, (plan.runs, *center.shape))
        factor, used = factor.factor if site.is_point else factor, used + size
        spread, direction_fns[name] = factor.spread(
            signs, draw_key if site.mode == "sampled" else None
        )
        points[name] = jnp.where(is_spread[name], spread, center)
        own = -jax.vmap(factor.log_prob)(spread).mean()
        entropy += jnp.where(is_spread[name], _weight(view, name) * own, 0.0)
    return _Design(points, probs, is_spread, direction_fns, entropy)


def _log_joint(
    plan: Plan, view: View, design: _Design, point: Position, probs: Position
) -> jax.Array:
    """The tempered log density of one run, averaged over the classes of the summed sites."""
    target, summed = view.target, [site for site in plan.sites if site.mode == "summed"]

    def at(classes: Array) -> jax.Array:
        values = {
            s.name: jnp.full(probs[s.name].shape[:-1], 1.0 * classes[i])
            for i, s in enumerate(summed)
        }
        position, total = view.params | point | values, jnp.zeros(())
        shared = target.earlier_log_prob(position)
        for name, term in target.terms(position, view.batch).items():
            log_prob, weight = term.log_prob(), target.power(name) * term.weight
            for i, site in enumerate(summed):
                if name in site.dependents:
                    log_prob = jnp.maximum(log_prob, _IMPOSSIBLE)
                    weight *= probs[site.name][..., classes[i]]
                else:
                    weight /= site.classes
            total += jnp.sum(weight * log_prob)
            jacobian = target.prior_share * _weight(view, name) * term.log_jacobian()
            shared += design.is_spread.get(name, False) * jacobian
        return total + shared / len(assignments)

    assignments = np.array(list(itertools.product(*(range(s.classes) for s in summed))), int)
    return jax.vmap(at)(assignments).sum()


def _expected(
    plan: Plan, view: View, design: _Design, points: Position, probs: Position, params: Position
) -> jax.Array:
    view = view._replace(params=params)
    each = jax.vmap(lambda point: _log_joint(plan, view, design, point, probs), axis_size=plan.runs)
    return each(points).mean()


def _flips(plan: Plan, view: View, design: _Design, site: SitePlan) -> jax.Array:
    """The log density with each element in turn set to each class, over a few runs."""
    runs = np.linspace(0, plan.runs, min(plan.runs, 4), endpoint=False).astype(int)
    points, shape = (
        jax.tree.map(lambda x: x[runs], design.points),
        design.points[site.name].shape[1:],
    )

    def flipped(point: Position, index: jax.Array) -> jax.Array:
        element, label = jnp.divmod(index, site.classes)
        value = jnp.ravel(point[site.name]).at[element].set(1.0 * label).reshape(shape)
        return _log_joint(plan, view, design, point | {site.name: value}, design.probs)

    count = math.prod(shape) * site.classes
    each = jax.lax.map(
        lambda index: jax.vmap(flipped, (0, None))(points, index).mean(),
        jnp.arange(count),
        batch_size=min(count, 64),
    )
    return jnp.maximum(each, _IMPOSSIBLE).reshape(*shape, site.classes)


@compiled_for_one_run
def _dependence_on_own_factor(plan: Plan, target: Target) -> jax.Array:
    """By site: how many standard deviations apart its updates from two unlike factors end.

    It takes only the plan, so that `diagnose` can use the program that `fit` has compiled.
    """
    rng_key, sites, family = jax.random.key(0), plan.sites, MeanField(plan=plan)
    start, scales, batch = target.init(rng_key), target.step_scales(), target.draw_batch(rng_key)

    noise = normal_like(subkey(rng_key, 2), start)

    def factors(shift: float, width: float) -> Q:
        q = {}
        for site in sites:
            value = start[site.name] + shift * scales[site.name] * (noise[site.name] + 0.5)
            q[site.name] = factor_at(site, value, width * scales[site.name])
        return target.batching.localize(q, batch) if target.batching and batch else q

    usual, other = factors(0.0, 0.3), factors(0.5, 0.6)

    def gap(mask: jax.Array) -> jax.Array:
        def update(last: Q, turn: jax.Array) -> tuple[Q, Q]:
            # The third trial is where the second one leads, as a loss may be linear near the start.
            own = optax.tree.where(turn == 1, other, last)
            q = {
                s.name: optax.tree.where(mask[i], own[s.name], usual[s.name])
                for i, s in enumerate(sites)
            }
            view = View(target, target.params, batch, subkey(rng_key, turn), Block(mask, 1.0))
            directions = Messages()(family, view, q).gradient
            moved = {name: factor.move(directions[name], 1.0) for name, factor in q.items()}
            return moved, moved

        def distance(ends: PyTree) -> jax.Array:
            first = jax.tree.map(lambda x: x[0], ends)
            return jnp.max(jnp.abs(jax.vmap(first.displacement)(ends)))

        _, ends = jax.lax.scan(update, usual, jnp.arange(3))
        return jnp.sum(jnp.where(mask, jnp.stack([distance(ends[s.name]) for s in sites]), 0.0))

    return jax.lax.map(gap, jnp.eye(len(sites), dtype=bool))


def _without_sums(plan: Plan) -> Plan:
    sites = (replace(s, mode="flipped") if s.mode == "summed" else s for s in plan.sites)
    return replace(plan, sites=tuple(sites))


@compiled_for_one_run
def _adds_up(plan: Plan, target: Target) -> jax.Array:
    """Whether the sum is right at mixed classes, as it is if no row reads another's class."""
    rng_key, rng = jax.random.key(0), np.random.default_rng(0)
    point, batch = target.init(rng_key), target.draw_batch(rng_key)
    point = target.batching.localize(point, batch) if target.batching and batch else point
    point |= {
        s.name: point[s.name] + rng.normal(0, 0.3, point[s.name].shape)
        for s in plan.sites
        if not s.classes
    }
    classes = {s.name: s.classes for s in plan.sites if s.mode == "summed"}
    view, design = (
        View(target, target.params, batch, rng_key),
        _Design({}, {}, {}, {}, jnp.zeros(())),
    )

    def agrees(mixed: Position) -> jax.Array:
        probs = {name: jax.nn.one_hot(x, classes[name]) for name, x in mixed.items()}
        with jax.default_matmul_precision("highest"):
            summed = _log_joint(plan, view, design, point, probs)
            direct = _log_joint(_without_sums(plan), view, design, point | mixed, {})
        return ~jnp.isfinite(direct) | (jnp.abs(summed - direct) <= 1e-5 * jnp.abs(direct) + 1e-4)

    trials = {name: rng.integers(n, size=(8, *point[name].shape)) for name, n in classes.items()}
    return jax.lax.map(agrees, trials).all()
