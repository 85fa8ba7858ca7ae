"""`pac_bayes`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn.core import descent
from numpyro_bnn.core.dependence import fixed_starts
from numpyro_bnn.core.loop import iterate, progress
from numpyro_bnn.core.noise import normal_like, subkey
from numpyro_bnn.core.options import check_count, check_positive
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Position
from numpyro_bnn.curvature.mode import Search, default_num_steps
from numpyro_bnn.linalg import Diagonal, Gaussian
from numpyro_bnn.methods.method import Method
from numpyro_bnn.posterior import Posterior
from numpyro_bnn.vi import bounds

_DELTA = 0.025
_FIRST_SHARE = 0.1  # Of the model's prior variance.
_POWER = 0.5  # The loss is (1 - p^_POWER) / _POWER: bounded, but not flat where p is small.


class _Problem(NamedTuple):
    run: descent.Descent
    site: str
    center: Position
    variances: Position
    noise_key: jax.Array


def pac_bayes(*, num_steps: int | None = None, learning_rate: float = 0.1) -> Method:
    """A diagonal Gaussian that minimises a bound on the error, for `diagnostics.pac_bayes`.

    The bound's prior is centred at the random start, and has the model's prior variances times a
    factor that is learned too. The result is no Bayesian posterior, and T has no effect on it.

    Args:
        num_steps: Adam's steps: by default 20 epochs, and at least 2,000.
        learning_rate: Adam's, in standard deviations of the bound's prior.
    """
    check_count("num_steps", num_steps, optional=True)
    check_positive("learning_rate", learning_rate)

    def run(target: Target, rng_key: jax.Array, progress_bar: bool) -> Posterior:
        target.require_latents("`pac_bayes`")
        site, layout = bounds.label_site(target), target.layout
        init_key, batch_key, noise_key = jax.random.split(rng_key, 3)
        means, variances = jax.device_get(bounds.prior_moments(target))
        # A start that is given, or that was adjusted to suit the data, may have seen the data.
        is_adjusted = target.dispersion != 1 or any(target.shifts.values())
        seen = layout.names if is_adjusted else fixed_starts(target, least_ndim=0)
        center = jax.device_get(target.init(init_key)) | {name: means[name] for name in seen}
        search = Search(target, True, num_steps or default_num_steps(target), learning_rate)
        zeros = jax.tree.map(np.zeros_like, center)
        q = {
            "offset": zeros,
            "log_ratio": zeros,
            "log_share": np.log(target.heat * 0 + _FIRST_SHARE),
        }
        problem = _Problem(search.descent(batch_key, ()), site, center, variances, noise_key)
        with progress(search.num_steps, "pac_bayes", progress_bar) as bar:
            state = q, descent.adam_init(q)
            (q, _), history = iterate(_step, problem, state, search.num_steps, bar)
        mean, std = map(layout.ravel, _gaussian(problem, q))
        details = {"prior_mean": np.asarray(layout.ravel(center))}
        held = Gaussian(mean, Diagonal(std**-2))
        return Posterior(target, held, method="pac_bayes", history=history, details=details)

    return Method("pac_bayes", run)


def _gaussian(problem: _Problem, q: Any) -> tuple[Position, Position]:
    """The mean and standard deviation. ``q`` holds both relative to the prior's."""
    width = jax.tree.map(lambda v: jnp.sqrt(v * jnp.exp(q["log_share"])), problem.variances)
    mean = jax.tree.map(lambda c, s, x: c + s * x, problem.center, width, q["offset"])
    return mean, jax.tree.map(lambda s, x: s * jnp.exp(x), width, q["log_ratio"])


def _step(problem: _Problem, state: Any) -> tuple[Any, jax.Array]:
    (q, moments), run = state, problem.run
    target, step = run.target, moments.count
    noise = normal_like(subkey(problem.noise_key, step), q["offset"])
    batch = target.draw_batch(run.rng_key, step)

    def objective(q: Any) -> tuple[jax.Array, jax.Array]:
        position = jax.tree.map(lambda m, s, e: m + s * e, *_gaussian(problem, q), noise)
        error, log_probs = bounds.classify(target, problem.site, position, batch)
        pairs = zip(*map(jax.tree.leaves, (q["offset"], q["log_ratio"])), strict=True)
        kl = sum(jnp.sum(x**2 + jnp.expm1(2 * r) - 2 * r) for x, r in pairs) / 2
        index = jnp.maximum(bounds.DENSITY * (np.log(bounds.WIDEST) - q["log_share"]), 1)
        half = bounds.budget(kl, index, target.num_observations, _DELTA, jnp) / 2

        def bound(error: jax.Array) -> jax.Array:  # Just above the kl-inverse, for small errors.
            return (jnp.sqrt(error + half) + jnp.sqrt(half)) ** 2

        # The loss stands in for the error in the gradient alone.
        loss = -jnp.mean(jnp.expm1(_POWER * log_probs)) / (2 * _POWER)
        return bound(error + loss - jax.lax.stop_gradient(loss)), bound(error)

    gradient, value = jax.grad(objective, has_aux=True)(q)
    rate = run.learning_rate * descent.decay(step, run.num_steps)
    direction, moments = descent.adam_direction(gradient, moments)
    paces = {"offset": rate, "log_ratio": rate / 3, "log_share": rate / 3}
    moved = {n: jax.tree.map(lambda x, d, n=n: x - paces[n] * d, q[n], direction[n]) for n in q}
    return (moved, moments), value
