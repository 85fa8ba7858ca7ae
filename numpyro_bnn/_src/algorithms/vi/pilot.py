"""Learning a prior's scales, in a fit of Kronecker-factored IVON at T = 1.

Every method takes its scales from this fit. A mode has no useful evidence of its own, a diagonal
Gaussian's ELBO favours far too narrow a prior, and a chain moves a centred scale too slowly. At a
lower T a network can fit every row, and its scales would grow without bound.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.algorithms.method import Run
from numpyro_bnn._src.algorithms.vi import rule, scales
from numpyro_bnn._src.algorithms.vi.eigenbasis import PERIOD, Eigenbasis, when
from numpyro_bnn._src.algorithms.vi.estimates.kronecker import LayerFisher
from numpyro_bnn._src.algorithms.vi.families.kronecker import KroneckerGaussian, least_steps
from numpyro_bnn._src.algorithms.vi.parts import View
from numpyro_bnn._src.algorithms.vi.rule import Rule, State
from numpyro_bnn._src.algorithms.vi.rule.method import begin, conclude, run_steps, step
from numpyro_bnn._src.algorithms.vi.scales import Scales
from numpyro_bnn._src.algorithms.vi.steps import SelfTuned
from numpyro_bnn._src.model.derived.scaled_sites import factors_of, with_factors
from numpyro_bnn._src.model.minibatches import for_mesh, try_minibatched
from numpyro_bnn._src.model.sites import discrete_error
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.runtime.interrupts import Interrupted
from numpyro_bnn._src.runtime.noise import split, subkey
from numpyro_bnn._src.runtime.runner import Runner

_FIRST, _LAST = 0.075, 0.8  # The part of a run in which the scales move.
_BATCH = 128
_MOST_STEPS = 4000  # Of a fit that is run for its scales alone.
# The noise of minibatches lengthens the mean, and so widens the prior, which adds to the noise.
# So its variance is held to the posterior's in a run of this length, and to less in a longer one.
_NOISY_STEPS = 2000


def fit_with_scales(
    given: Rule,
    num_steps: int | None,
    run: Run,
    target: Target,
    rng_key: jax.Array,
    runner: Runner,
) -> Posterior:
    """The fit ``run`` of a Kronecker rule, with learned factors: in one run if its prior allows."""
    family = rule.bind(given, target).family
    if isinstance(family, KroneckerGaussian) and family.has_normal_prior:
        return _run(given, num_steps, target, rng_key, runner, True)
    pilot_key, rng_key = split(rng_key, 2)
    return run(with_learned_scales(target, pilot_key, runner, True), rng_key, runner)


def _run(
    given: Rule,
    num_steps: int | None,
    target: Target,
    rng_key: jax.Array,
    runner: Runner,
    factors: bool,
) -> Posterior:
    """Runs a Kronecker rule, and moves the model's scale sites and, if asked, its ``factors``."""
    assert isinstance(given.step, Eigenbasis)
    names = scales.latent_scales(target)
    by_input = any(target.structure.by_name[name].shape for name in names)
    limited = replace(
        given.step, max_noise=_NOISY_STEPS / least_steps(target), follows_prior=by_input
    )
    bound = rule.bind(replace(given, step=limited), target)
    count = num_steps or bound.family.default_num_steps(target)
    state, keys = begin(bound, target, rng_key)
    logs = np.zeros_like(factors_of(target)) if factors else None
    first = Scales(logs, {name: state.q["loc"][name] for name in names})

    def posterior_of(found: tuple[tuple[State, Scales], np.ndarray]) -> Posterior:
        (state, learned), history = found
        return conclude(bound, scales.under(target, learned), state, history, count)

    context = bound, target, keys, np.int32(count)
    with runner.stage("prior scales", count) as stage:
        return run_steps(_step, context, (state, first), count, stage, posterior_of)


def _step(context: tuple[Any, Target, jax.Array, Any], carry: tuple[State, Scales]) -> Any:
    (bound, target, keys, num_steps), (state, learned) = context, carry
    is_moving = (_FIRST * num_steps <= state.i) & (state.i < _LAST * num_steps)
    view = View(target, state.params, target.draw_batch(keys[0], state.i), subkey(keys[0], state.i))
    is_due = is_moving & (state.i % PERIOD == 0)
    learned = when(is_due, lambda x: scales.update(bound.family, view, state, x), learned)
    loc = dict(state.q["loc"])
    for name, value in learned.sites.items():
        loc[name] = jnp.where(state.i < _LAST * num_steps, value, loc[name])
    context = bound, scales.under(target, learned), keys, num_steps
    state, loss = step(context, state._replace(q=state.q | {"loc": loc}))
    return (state, learned), loss


def pilot(target: Target, rng_key: jax.Array, runner: Runner, factors: bool) -> Posterior:
    """A fit that is run for its scales alone, with batches of its own choice."""
    for name in target.layout.names:
        if target.structure.by_name[name].support == "discrete":
            raise discrete_error(name, "give `prior_scale` a number or ")
    own = replace(target, temperature=np.ones_like(target.temperature)).with_start(shuffled=())
    if own.batching is None or own.batching.local or not own.call.sources:
        # Long epochs need larger batches, or the noise would allow only short steps.
        rows = own.num_observations
        size = int(np.clip(rows // 64, _BATCH, 8 * _BATCH))
        own = for_mesh(try_minibatched(own, size if rows > 2 * size else rows), runner.mesh)
    # Under a heavy tail the update has no stable fixed point.
    family, estimate = KroneckerGaussian(approximates_prior=True), LayerFisher(antithetic=False)
    kron = Rule(family, estimate, Eigenbasis(SelfTuned()), "ivon (kron)")
    count = int(np.clip(20 * own.batches_per_epoch, least_steps(own), _MOST_STEPS))
    try:
        return _run(kron, count, own, rng_key, runner.unwatched(), factors)
    except Interrupted:
        raise Interrupted() from None


def with_learned_scales(
    target: Target, rng_key: jax.Array, runner: Runner, factors: bool
) -> Target:
    """The target with a pilot's ``factors``, and with its scale sites starting at the pilot's."""
    fitted = pilot(target.with_initial_params(rng_key), rng_key, runner, factors)
    mean = target.layout.unravel(np.asarray(fitted.distribution.mean))
    if factors:
        target = with_factors(target, factors_of(fitted.target))
    return target.with_start(values={name: mean[name] for name in scales.latent_scales(target)})
