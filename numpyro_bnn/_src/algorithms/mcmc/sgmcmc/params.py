"""Fitting a model's ``param`` sites before its latent sites are sampled."""

import jax

from numpyro_bnn._src.algorithms.mcmc.sampler import init_chains, step_chains
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.langevin import LangevinSampler, LangevinState
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime.loop import iterate
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.runtime.runner import Runner

_STEPS_EACH = 20  # The gradient steps in one transition.
_CHEAP_SIZE = 1000  # Up to so many latent values, steps are cheap enough for a long run.
_LONG_RUN, _SHORT_RUN = 1000, 200  # In transitions. A short run still covers 20 epochs.


def _step(
    context: tuple[LangevinSampler, Target, int], state: LangevinState
) -> tuple[LangevinState, jax.Array]:
    sampler, target, count = context
    state = step_chains(sampler, target, state, count)
    return state, state.minibatch_energy


def fit_params(target: Target, rng_key: jax.Array, runner: Runner) -> Target:
    """The target with any ``param`` sites set by stochastic EM on a Langevin chain."""
    if not target.fitted_params:
        return target
    init_key, chain_key = split(rng_key, 2)
    sampler = LangevinSampler(_STEPS_EACH, learns_params=True)
    is_cheap = target.layout.size <= _CHEAP_SIZE
    count = _LONG_RUN if is_cheap else max(_SHORT_RUN, int(target.batches_per_epoch))
    state = init_chains(sampler, target, chain_key, target.params | target.init(init_key), count)
    with runner.stage("param sites", count * _STEPS_EACH) as stage:
        state, _ = iterate(
            _step, (sampler, target, count), state, count, stage, steps_each=_STEPS_EACH
        )
    return target.with_params(state.z)
