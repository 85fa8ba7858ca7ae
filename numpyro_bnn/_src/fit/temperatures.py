"""The search behind ``temperature="learn"``."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from scipy.special import logsumexp

from numpyro_bnn._src.model.derived import holdout
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.pointwise import log_likelihoods
from numpyro_bnn._src.runtime.interrupts import Interrupted
from numpyro_bnn._src.runtime.runner import Runner

_HELD_OUT, _MOST_HELD_OUT = 0.2, 5000  # A share of the rows, and a number.
_STRIDE = 4.0  # The factor between two temperatures that are tried.
_FARTHEST = 5  # In strides from T = 1.
_NUM_SAMPLES = 100
# In nats over all the held-out points. If a few of them hold no error, each colder fit gains a
# little on every one, while a single error on a new row would cost more than all of that.
_LEAST_GAIN = 2.0


def split(target: Target, rng_key: jax.Array) -> tuple[Target, Target]:
    """The rows to fit, and those that score a temperature."""
    if not target.likelihood:
        raise ModelError("The model has no likelihood site to score. Name one in `likelihood`.")
    try:
        share = min(_HELD_OUT, _MOST_HELD_OUT / target.num_observations)
        return holdout.split(target, share, rng_key)
    except ValueError as error:
        raise ModelError(
            '`temperature="learn"` holds out rows at random, which this model does not allow. '
            f"Give `diagnostics.learn_temperature` a `validation` of your own. The cause: {error}"
        ) from error


def at_temperature(target: Target, temperature: float) -> Target:
    """The target with another T."""
    return replace(target, temperature=np.asarray(temperature, target.temperature.dtype))


def best_temperature(
    run: Callable[[Target, Runner], Posterior],
    training: Target,
    held_out: Target,
    rng_key: jax.Array,
    runner: Runner,
) -> float:
    """The T whose fit by ``run`` gives the held-out points the highest density."""

    def score(strides: int) -> np.ndarray:
        try:
            temperature = _STRIDE**strides
            own = stage.part(f"T={temperature:g}").quiet().unwatched()
            posterior = run(at_temperature(training, temperature), own)
        except Interrupted:
            raise Interrupted() from None
        each = log_likelihoods(posterior, held_out, rng_key, _NUM_SAMPLES)
        stage.advance(1)
        return np.nan_to_num(logsumexp(each, axis=0) - np.log(len(each)), nan=-1e6, neginf=-1e6)

    with runner.stage("temperatures", 3) as stage:
        return float(f"{_STRIDE ** search(score):.2g}")


def search(score: Callable[[int], np.ndarray]) -> float:
    """Walks from 0 while the points' total score rises by more than chance would explain.

    It stays at 0 if neither neighbour is better. Otherwise it ends at the top of the parabola
    through the last three places.
    """
    points = {0: score(0), -1: score(-1)}

    def gains(new: int, old: int, least: float = _LEAST_GAIN) -> bool:
        change = points[new] - points[old]
        return bool(change.sum() > max(change.std() * np.sqrt(len(change)), least))

    place, direction = (-1, -1) if gains(-1, 0) else (0, 1)
    if place == 0 and gains(-1, 0, least=0):  # A small but sure gain may lead to a large one.
        points[-2] = score(-2)
        place, direction = (-2, -1) if gains(-2, 0) and gains(-2, -1, least=0) else (0, 1)
    while abs(place) < _FARTHEST:
        points[place + direction] = score(place + direction)
        if not gains(place + direction, place):
            break
        place += direction
    else:
        return place
    if place == 0:
        return 0
    low, middle, high = (points[place + i].mean() for i in (-1, 0, 1))
    bend = 2 * middle - low - high
    return place + (np.clip((high - low) / (2 * bend), -0.5, 0.5) if bend > 0 else direction / 2)
