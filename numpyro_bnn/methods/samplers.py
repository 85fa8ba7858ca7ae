"""The methods that run Markov chains."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from numpyro_bnn.core import backend
from numpyro_bnn.core.loop import iterate, progress
from numpyro_bnn.core.options import check_count, check_memory
from numpyro_bnn.core.target import Target
from numpyro_bnn.mcmc.hamiltonian import Hamiltonian
from numpyro_bnn.mcmc.langevin import Langevin
from numpyro_bnn.mcmc.params import fit_params
from numpyro_bnn.mcmc.sampler import Sampler, init_chains, step_chains
from numpyro_bnn.methods.method import Method
from numpyro_bnn.posterior import Posterior
from numpyro_bnn.posterior.stock import chain_fields


def nuts(
    *,
    num_steps: int = 1000,
    num_chains: int = 4,
    num_warmup: int | None = None,
    step_size: float | None = None,
    target_accept_prob: float = 0.8,
    dense_mass: bool | None = None,
    max_tree_depth: int = 10,
) -> Method:
    """NUTS on all the data.

    Args:
        num_steps: The transitions of one chain, warm-up included.
        num_chains: The number of chains.
        num_warmup: How many of the transitions are warm-up; by default half.

    The other arguments are those of `mcmc.TemperedNUTS`.
    """
    sampler = Hamiltonian("NUTS", step_size, target_accept_prob, dense_mass, max_tree_depth)
    return _hamiltonian("nuts", sampler, num_steps, num_chains, num_warmup)


def hmc(
    *,
    num_steps: int = 1000,
    num_chains: int = 4,
    num_warmup: int | None = None,
    step_size: float | None = None,
    target_accept_prob: float = 0.8,
    dense_mass: bool | None = None,
    trajectory_length: float = math.pi,
) -> Method:
    """HMC on all the data. The arguments are those of `nuts` and `mcmc.TemperedHMC`."""
    sampler = Hamiltonian(
        "HMC", step_size, target_accept_prob, dense_mass, trajectory_length=trajectory_length
    )
    return _hamiltonian("hmc", sampler, num_steps, num_chains, num_warmup)


def sgld(
    *,
    num_steps: int | None = None,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    step_size: float | None = None,
    precondition: bool = True,
    max_excess_variance: float = 0.1,
    warm_start: bool = True,
) -> Method:
    """Stochastic-gradient Langevin dynamics.

    Args:
        num_steps: The gradient steps of one chain, warm-up included. By default from 5,000 to
            40,000, as the cost of a step allows, and at least 20 epochs.
        num_chains: The number of chains.
        num_warmup: How many of the steps are warm-up; by default half.
        num_samples: About how many draws each chain keeps: by default 500, or fewer if the model
            is so large that all the draws would pass 256 MB.

    The other arguments are those of `mcmc.SGLD`.
    """
    _check_lengths(num_steps, num_chains, num_warmup)
    check_count("num_samples", num_samples, optional=True)
    settings = Langevin(1, step_size, precondition, max_excess_variance, warm_start)

    def run(target: Target, rng_key: jax.Array, progress_bar: bool) -> Posterior:
        target.require_latents("SGLD")
        size, per_epoch = target.layout.size, target.batches_per_epoch
        affordable = np.clip(1e10 * per_epoch / (size * target.num_observations), 5000, 40_000)
        total = num_steps or int(
            max(affordable, min(20 * per_epoch, 200_000), 2 * (num_warmup or 0))
        )
        warmup = total // 2 if num_warmup is None else num_warmup
        kept = num_samples or int(np.clip(2**26 // (size * num_chains), 10, 500))
        each = max((total - warmup) // kept, 1)
        sampler = replace(settings, steps_per_sample=each)
        lengths = warmup // each, (total - warmup) // each
        return _run_chains(
            "sgld", sampler, target, rng_key, num_chains, lengths, progress_bar, each
        )

    return Method("sgld", run)


def _check_lengths(num_steps: int | None, num_chains: int, num_warmup: int | None) -> None:
    check_count("num_steps", num_steps, optional=True)
    check_count("num_chains", num_chains)
    check_count("num_warmup", num_warmup, 0, optional=True)
    if num_steps is not None and num_warmup is not None and num_warmup >= num_steps:
        raise ValueError(
            f"`num_steps` ({num_steps}) includes the warm-up, so it must exceed `num_warmup` "
            f"({num_warmup})."
        )


def _hamiltonian(
    name: str, sampler: Hamiltonian, num_steps: int, num_chains: int, num_warmup: int | None
) -> Method:
    check_count("num_steps", num_steps)
    _check_lengths(num_steps, num_chains, num_warmup)
    warmup = num_steps // 2 if num_warmup is None else num_warmup

    def run(target: Target, rng_key: jax.Array, progress_bar: bool) -> Posterior:
        target.require_latents(sampler.algo)
        lengths = warmup, num_steps - warmup
        return _run_chains(name, sampler, target, rng_key, num_chains, lengths, progress_bar)

    return Method(name, run, full_batch=True)


def _transition(context: tuple[Sampler, Target, int], state: Any) -> tuple[Any, Any]:
    sampler, target, num_warmup = context
    state = step_chains(sampler, target, state, num_warmup)
    ravel = jax.vmap(target.layout.ravel) if state.i.ndim else target.layout.ravel
    return state, (ravel(state.z), {name: attrgetter(name)(state) for name in sampler.stats})


def _run_chains(
    name: str,
    sampler: Sampler,
    target: Target,
    rng_key: jax.Array,
    num_chains: int,
    lengths: tuple[int, int],
    progress_bar: bool,
    steps_each: int = 1,
) -> Posterior:
    """Runs chains for ``lengths``: so many transitions of warm-up, and so many that are kept."""
    (num_warmup, num_draws), size = map(int, lengths), target.layout.size
    what = f"{num_chains} x {num_draws:,} draws of {size:,} values"
    check_memory(8.0 * num_chains * num_draws * size, what, "Keep fewer draws or chains.")
    params_key, init_key, chain_key = jax.random.split(rng_key, 3)
    target = fit_params(target, params_key, progress_bar)
    starts = [target.init(key) for key in jax.random.split(init_key, num_chains)]
    keys, count = jax.random.split(chain_key, num_chains), num_warmup + num_draws

    with progress(num_chains * count * steps_each, name, progress_bar) as bar:

        def run(key: jax.Array, z: Any) -> Any:
            state = init_chains(sampler, target, key, z, num_warmup)
            context, each = (sampler, target, num_warmup), steps_each * key.size
            return iterate(
                _transition, context, state, count, bar, skip=num_warmup, steps_each=each
            )[1]

        if backend.default_chain_method() == "vectorized":
            records = run(keys, jax.tree.map(lambda *xs: np.stack(xs), *starts))
            values, stats = jax.tree.map(lambda x: x.swapaxes(0, 1), records)
        else:
            values, stats = jax.tree.map(lambda *xs: np.stack(xs), *map(run, keys, starts))
    return Posterior(**chain_fields(target, values, stats), method=name)
