"""A fit that first settles the prior's scale and the temperature, where `fit` is asked to."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import jax
import numpy as np

from numpyro_bnn._src.algorithms.mcmc.sgmcmc.sghmc import sghmc
from numpyro_bnn._src.algorithms.method import Algorithm, Method, brief, run
from numpyro_bnn._src.algorithms.vi import pilot
from numpyro_bnn._src.algorithms.vi.scales import latent_scales
from numpyro_bnn._src.curvature.kronecker import layers_of
from numpyro_bnn._src.fit import temperatures
from numpyro_bnn._src.fit.default import in_even_batches
from numpyro_bnn._src.fit.input_scale import suited_to_inputs
from numpyro_bnn._src.model.dependence import dependents, has_latent_scales
from numpyro_bnn._src.model.derived.scaled_sites import scaled, sites_to_scale
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.minibatches import for_mesh
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import with_record
from numpyro_bnn._src.runtime.interrupts import Interrupted
from numpyro_bnn._src.runtime.noise import fold_in
from numpyro_bnn._src.runtime.runner import Runner

Setting = float | Literal["learn"]

# Folded into the key of a fit, for its other random parts.
_PILOT, _SPLIT, _SCORE = 1001, 1002, 1003
_LEAST_ROWS = 200  # With fewer, the held-out fifth cannot tell one temperature from another.


def is_learned(name: str, value: object) -> bool:
    """Whether the argument of that name is "learn". Refuses any other text."""
    if isinstance(value, str) and value != "learn":
        raise ValueError(f'`{name}` must be a positive number or "learn", got {value!r}.')
    return isinstance(value, str)


def prefers_learned_temperature(target: Target) -> bool:
    """Whether a ready-made model asks for a learned T, and has rows in memory to hold out."""
    model = target.call.model
    is_asked = isinstance(model, EncodedModel) and model.learns_temperature
    return is_asked and target.num_observations >= _LEAST_ROWS and not target.call.sources


def with_prior_scale(target: Target, prior_scale: Setting) -> tuple[Target, bool]:
    """The target with a factor on each weight's prior if it needs one, and whether to learn it."""
    model = target.call.model
    is_asked = prior_scale == "learn"
    if is_asked and has_latent_scales(target):
        return target, False
    if prior_scale == 1:
        is_asked = isinstance(model, EncodedModel) and model.learns_prior
        if not is_asked:
            return target, False
    sites = sites_to_scale(target.call, target.structure, None)
    if not is_asked:
        return scaled(target, dict.fromkeys(sites, float(prior_scale))), False
    return suited_to_inputs(scaled(target, dict.fromkeys(sites, 1.0))), True


def with_scales(
    method: Method, target: Target, learns: bool, rng_key: jax.Array, runner: Runner
) -> Target:
    """The target with its factors learned, and a start for the scale sites of its layers."""
    own = method.run if isinstance(method.run, Algorithm) else Algorithm(method.run)
    if learns and own.learn_scales:
        return own.learn_scales(target.with_initial_params(rng_key), rng_key)
    needs_no_pilot = own.samples_scales or "discrete" in method.admits
    if has_latent_scales(target) and not needs_no_pilot:
        return _with_sampled_scales(target, fold_in(rng_key, _PILOT), runner)
    if learns or (not needs_no_pilot and _has_scale_sites(target)):
        key = fold_in(rng_key, _PILOT)
        return pilot.with_learned_scales(target, key, runner, learns)
    return target


def _with_sampled_scales(target: Target, rng_key: jax.Array, runner: Runner) -> Target:
    """Starts each scale at its mean in a short chain.

    The scales multiply each other, and the usual pilot cannot share a change out among them.
    """
    own = replace(target, temperature=np.ones_like(target.temperature))
    own = for_mesh(in_even_batches(own), runner.mesh)
    try:
        chains = run(sghmc(precondition="kron", num_chains=2), own, rng_key, runner.unwatched())
    except Interrupted:
        raise Interrupted() from None
    mean = target.layout.unravel(np.asarray(chains.distribution.mean))
    return target.with_start(values={name: mean[name] for name in latent_scales(target)})


def _has_scale_sites(target: Target) -> bool:
    """Whether a latent site sets the prior scale of a layer's matrix."""
    matrices = [n for n, x in zip(target.layout.names, target.layout.shapes, strict=True) if x[1:]]
    if not matrices or target.structure.processes() or not (names := latent_scales(target)):
        return False
    below = dependents(target)
    return any(
        x.weight in below[n] and x.weight in matrices for x in layers_of(target) for n in names
    )


def planned(
    method: Method,
    target: Target,
    prior_scale: Setting,
    learns_temperature: bool,
    rng_key: jax.Array,
    runner: Runner,
) -> Callable[[], Posterior]:
    """The whole fit as a function. What cannot be done is refused here, before any of it."""
    target, learns = with_prior_scale(target, prior_scale)
    learned = ("prior_scale",) * learns + ("temperature",) * learns_temperature
    at_once = method.run.with_scales if isinstance(method.run, Algorithm) else None
    if learns_temperature:
        temperatures.split(target, fold_in(rng_key, _SPLIT))

    def work() -> Posterior:
        if learns and not learns_temperature and target.temperature == 1 and at_once:
            return run(replace(method, run=at_once), target, rng_key, runner)
        tuned = with_scales(method, target, learns, rng_key, runner)
        if learns_temperature:
            best = temperatures.best_temperature(
                lambda x, own: run(brief(method), x, rng_key, own),
                *temperatures.split(tuned, fold_in(rng_key, _SPLIT)),
                fold_in(rng_key, _SCORE),
                runner,
            )
            tuned = temperatures.at_temperature(tuned, best)
        return run(method, tuned, rng_key, runner)

    return lambda: recording(work(), learned)


def recording(posterior: Posterior, learned: tuple[str, ...]) -> Posterior:
    """The posterior with the names of the arguments of `fit` that were learned, if any were."""
    return with_record(posterior, learned=learned or None)
