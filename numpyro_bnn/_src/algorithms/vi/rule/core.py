"""`Rule`, and the steps of a run, which `fit` and NumPyro's ``SVI`` share."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from numpyro_bnn._src.algorithms.vi.parts import Block, Clock, Estimator, Family, Q, Step, View
from numpyro_bnn._src.algorithms.vi.steps import Plain
from numpyro_bnn._src.curvature import descent
from numpyro_bnn._src.distributions import Distribution, Draws
from numpyro_bnn._src.model.dependence import has_latent_scales, prior_scale_sites
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target, require_latents
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.record import record_of
from numpyro_bnn._src.runtime.compiled import compiled, eagerly
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.types import Array, Batch, Kind, Position, PyTree

_PRECISE_UP_TO = 20_000  # Latent values.


class State(NamedTuple):
    """The state of a run.

    Attributes:
        q: The parameters of the variational distribution.
        memory: What the step remembers.
        params: The model's ``param`` sites, which Adam fits.
        moments: Adam's state.
        scales: The unit of Adam's step for each ``param`` site.
        i: The number of steps taken.
        skipped: How many of them had an estimate that was not finite.
    """

    q: Q
    memory: PyTree
    params: Position
    moments: optax.OptState
    scales: Position
    i: jax.Array
    skipped: jax.Array


@dataclass(frozen=True)
class Rule:
    """An instance of the Bayesian learning rule: natural-gradient descent on the negative ELBO.

    A step is λ ← (1 - rate) λ - rate ∇_μ E_q[U]. Here q is the approximate posterior, λ and μ are
    its natural and mean parameters, and U is the energy, or negative log joint density. Run a rule
    with `methods.learning_rule`, or under NumPyro's ``SVI`` with `AutoRule`.

    Args:
        family: The form of q, as an instance of a class in `vi.families`.
        estimate: How the expectation is estimated, as an instance of a class in `vi.estimates`.
            Each of those says which families it serves.
        step: How far each step goes, as an instance of a class in `vi.steps`. The default is
            ``Plain()``.
        name: What the posterior reports as its ``method``, by default "learning_rule".

    References:
        Khan and Rue (2023), "The Bayesian Learning Rule", https://arxiv.org/abs/2107.04562.
    """

    family: Family
    estimate: Estimator
    step: Step = Plain()  # noqa: RUF009
    name: str = "learning_rule"

    def __post_init__(self) -> None:
        parts = ("family", Family, "families"), ("estimate", Estimator, "estimates")
        for name, kind, module in (*parts, ("step", Step, "steps")):
            if not isinstance(getattr(self, name), kind):
                raise ValueError(
                    f"`{name}` must be an instance of a class in `vi.{module}`, got "
                    f"{getattr(self, name)!r}."
                )
        if not isinstance(self.family, self.estimate.families):
            served = [family.__name__ for family in self.estimate.families]
            raise ValueError(
                f"`estimate` {type(self.estimate).__name__} serves the families {served}, and "
                f"not {type(self.family).__name__}."
            )
        self.step.check(self.family)


def check_rule(rule: object) -> None:
    """Checks the argument of that name."""
    if not isinstance(rule, Rule):
        raise ValueError(f"`rule` must be a `vi.Rule`, got {rule!r}.")


def bind(rule: Rule, target: Target) -> Rule:
    """The rule with whatever depends on the model settled."""
    require_latents(target, f"`{rule.name}`")
    if _is_delta(rule) and (
        scales := [n for n in prior_scale_sites(target) if n not in target.start.values]
    ):
        raise ModelError(
            f"Site {scales[0]!r} sets the width of a prior, so the joint mode that the delta "
            "method seeks may be degenerate. Use `methods.laplace` or `map_estimate`, which set it "
            "by the evidence, or a rule that takes draws."
        )
    with eagerly():
        return replace(rule, family=rule.estimate.bind(rule.family, target))


@compiled
def first_q(rule: Rule, target: Target, rng_key: jax.Array) -> Q:
    """Where a run starts, unless it goes on from another."""
    with _precision(target):
        return rule.family.init(target, rng_key)


@compiled
def start(rule: Rule, target: Target, q: Q) -> State:
    """The state at ``q`` and the target's ``param`` sites."""
    scales, zero = target.step_scales(), jnp.zeros((), int)

    def gradient() -> PyTree:
        view = View(target, target.params, None, jax.random.key(0))
        return rule.estimate(rule.family, view, q).gradient

    with _precision(target):
        memory = rule.step.init(target, q, lambda: jax.eval_shape(gradient))
    own = {name: scales[name] for name in target.params}
    return State(q, memory, target.params, descent.adam_init(target.params), own, zero, zero)


def advance(
    rule: Rule, target: Target, state: State, batch: Batch, rng_key: jax.Array, num_steps: jax.Array
) -> tuple[State, jax.Array]:
    """One step of a run of ``num_steps``, and the loss before it."""
    jacobian, done = _kind(rule) != "point", state.i / num_steps
    view = View(target, state.params, batch, rng_key, None, jacobian, done)
    local = target.batching.local if target.batching else ()
    q = target.batching.localize(state.q, batch) if local else state.q  # type: ignore
    blocks = rule.family.blocks(target)
    with _precision(target):
        q, memory, loss, gradient, ok = _sweep(
            rule, view, q, state.memory, (state.i, num_steps), blocks
        )
    if _is_delta(rule) and target.start.values:  # These scales have no useful joint mode.
        q = q | {"loc": q["loc"] | target.start.values}
    elif has_latent_scales(target) and isinstance(q.get("loc"), dict):  # They would collapse.
        q = q | {"loc": q["loc"] | {n: state.q["loc"][n] for n in prior_scale_sites(target)}}
    if local:  # Each batch's local factors are fitted afresh, and then forgotten.
        q |= {name: state.q[name] for name, _, _ in local}
    rate = descent.LEARNING_RATE * descent.decay(state.i, num_steps) * ok
    params, moments = descent.adam_update(state.params, gradient, state.moments, state.scales, rate)
    return State(q, memory, params, moments, state.scales, state.i + 1, state.skipped + ~ok), loss


def _precision(target: Target) -> AbstractContextManager[Any]:
    """Full-precision matrix products, unless the model is large enough to need a GPU's speed."""
    is_large = target.layout.size > _PRECISE_UP_TO
    return nullcontext() if is_large else jax.default_matmul_precision("highest")


def _kind(rule: Rule) -> Kind:
    return rule.estimate.kind(rule.family)


def _is_delta(rule: Rule) -> bool:
    return _kind(rule) in ("point", "laplace")


def _sweep(
    rule: Rule, view: View, q: Q, memory: PyTree, clock: Clock, blocks: Block | None
) -> tuple[Q, PyTree, jax.Array, Position, jax.Array]:
    """Moves each block in turn. The loss and the params' gradient are the last one's."""
    family = rule.family

    def visit(carry: tuple[Q, PyTree], view: View) -> tuple[PyTree, PyTree]:
        q, memory = carry
        estimate = rule.estimate(family, view, q, rule.step.baseline(memory))
        moved, memory, ok = rule.step(
            family,
            view,
            q,
            estimate,
            memory,
            clock,
            lambda x: rule.estimate.loss(family, view, q, x),
        )
        return (moved, memory), (family.total(q, estimate.loss), estimate.params, ok)

    if blocks is None:
        carry, results = visit((q, memory), view)
        return *carry, *results

    def turn(carry: tuple[Q, PyTree], inputs: tuple[Block, jax.Array]) -> tuple[PyTree, PyTree]:
        return visit(carry, view._replace(block=inputs[0], rng_key=subkey(view.rng_key, inputs[1])))

    carry, (*results, oks) = jax.lax.scan(turn, (q, memory), (blocks, jnp.arange(len(blocks.rate))))
    return *carry, *jax.tree.map(lambda x: x[-1], results), oks.all()


def finish(
    rule: Rule, target: Target, q: Q, progress: Array, history: np.ndarray | None = None
) -> Posterior:
    """The result, from a target that holds the fitted ``param`` sites."""
    has_local = bool(target.batching and target.batching.local)
    distribution, measured = _conclude(rule, target, q, has_local)
    if _kind(rule) == "point":
        distribution = Draws(distribution.mean[None, None])
    target = target.with_all_rows() if has_local else target
    # As for a saved file, the name and the kind decide the class: a rule may end at a mode.
    record = record_of(rule.name, _kind(rule), jax.device_get(measured | {"progress": progress}))
    return Posterior(target, distribution, method=rule.name, history=history, record=record)


@compiled
def _conclude(
    rule: Rule, target: Target, q: Q, has_local: bool
) -> tuple[Distribution, dict[str, Any]]:
    view = View(target.with_all_rows(), target.params, None, jax.random.key(0))
    with jax.default_matmul_precision("highest"):
        if has_local:
            blocks = rule.family.blocks(target, only_local=True)
            q = _sweep(replace(rule, step=Plain(1.0)), view, q, None, (0, 1), blocks)[0]
        return rule.family.distribution(target, q), rule.estimate.measure(rule.family, view, q)
