"""Natural-gradient variational inference."""

from typing import Any

import jax
import numpy as np

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.loop import iterate, progress
from numpyro_bnn.core.noise import subkey, subkeys
from numpyro_bnn.core.options import check_count
from numpyro_bnn.core.target import Target
from numpyro_bnn.methods.method import Method
from numpyro_bnn.posterior import Posterior
from numpyro_bnn.vi.ivon import IVON, IVONState, default_num_steps, to_gaussian


def ivon(
    *,
    num_steps: int | None = None,
    learning_rate: float = 3.0,
    beta2: float | None = None,
    init_scale: float | None = None,
    antithetic: bool | None = None,
) -> Method:
    """A diagonal Gaussian, fitted by IVON.

    Args:
        num_steps: By default at least 4,000 steps and 30 epochs, and more where steps are cheap.

    The other arguments are those of `vi.AutoIVON`.
    """
    check_count("num_steps", num_steps, optional=True)
    rule = IVON(learning_rate, beta2, init_scale, antithetic)

    def run(target: Target, rng_key: jax.Array, progress_bar: bool) -> Posterior:
        target.require_latents("IVON")
        count = num_steps or default_num_steps(target)
        state, keys = _init(rule, target, rng_key)
        with progress(count, "ivon", progress_bar) as bar:
            context = rule, target, keys, np.int32(count)
            state, history = iterate(_step, context, state, count, bar)
        return Posterior(
            target.with_params(state.params),
            to_gaussian(target, state.mean, state.precision),
            method="ivon",
            kind="variational",
            history=history,
            details={"progress": np.array([count, count, int(state.skipped)])},
        )

    return Method("ivon", run)


@compiled
def _init(rule: IVON, target: Target, rng_key: jax.Array) -> tuple[IVONState, jax.Array]:
    mean = target.init(subkey(rng_key, 2))
    state = rule.init(target, mean, rule.initial_scale(target, mean), target.params)
    return state, subkeys(rng_key, 2)


def _step(context: tuple[IVON, Target, jax.Array, Any], state: IVONState) -> tuple[IVONState, Any]:
    rule, target, (batch_key, noise_key), num_steps = context
    scale = jax.tree.map(jax.lax.rsqrt, state.precision)
    batch = target.draw_batch(batch_key, state.step)
    rng_key = subkey(noise_key, state.step)
    loss, estimate = rule.estimate(target, state.mean, scale, state.params, batch, rng_key)
    return rule.update(state, estimate, num_steps), loss
