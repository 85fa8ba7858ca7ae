"""`learn_temperature`, which reports the score of each temperature that it tries.

``fit(temperature="learn")`` has a cheaper search in `fit/temperatures.py`, which uses shortened
fits and leaves T = 1 only for a gain that exceeds its standard error.
"""

import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from scipy.special import logsumexp

from numpyro_bnn._src.algorithms.method import Method, run, runner_for
from numpyro_bnn._src.algorithms.spread import spread
from numpyro_bnn._src.diagnostics.calibration.loo import leave_one_out
from numpyro_bnn._src.fit.agreement import require_agreement
from numpyro_bnn._src.fit.fit import prepare
from numpyro_bnn._src.fit.temperatures import at_temperature
from numpyro_bnn._src.fit.tuning import with_prior_scale, with_scales
from numpyro_bnn._src.model.derived import holdout
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import as_key, check_count, check_fraction, check_positive
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.inputs.binding import local_latents
from numpyro_bnn._src.posterior.pointwise import log_likelihoods
from numpyro_bnn._src.runtime.runner import Runner, running
from numpyro_bnn._src.types import Model, Temper

# The default search works in log10 T. It starts with a grid around the untempered posterior.
_FIRST_GRID = (-1.0, -0.5, 0.0, 0.5, 1.0)
_LOG_STEP = 0.5  # The step beyond an end of that grid, which keeps its spacing.
_MAX_LOG_TEMPERATURE = 5.0  # This ends a search whose score keeps rising.
_MIN_GAIN = 1e-3  # A smaller gain, in nats a point, is not worth another step outward.
_MAX_PARETO_K = 0.7  # The usual limit above which Pareto-smoothed importance sampling fails.
_MAX_UNRELIABLE_FRACTION = 0.05  # A score is trusted unless more of its points exceed that limit.


@dataclass(frozen=True, eq=False, repr=False)
class TemperatureSweep:
    """The result of `learn_temperature`. It prints as a table, and `plots` can draw it.

    The four arrays have one entry for each temperature, in increasing order.

    Attributes:
        temperature: The temperature that scored best.
        posterior: The fit at that temperature, on all the training rows.
        temperatures: Each temperature that was tried.
        scores: The mean log predictive density of a held-out point, in nats. Higher is better.
        errors: The standard error, over points, of each score's difference from the best score.
        reliable: Whether each score can be trusted. An unreliable score is never preferred to a
            reliable one.
        criterion: How the fits were scored, which is "held-out" or "loo".
    """

    temperature: float
    posterior: Posterior
    temperatures: np.ndarray
    scores: np.ndarray
    errors: np.ndarray
    reliable: np.ndarray
    criterion: Literal["held-out", "loo"]

    def __repr__(self) -> str:
        lines = [f"Best T on the {self.posterior.temper}: {self.temperature:.3g}"]
        lines.append(f"{'T':>10}{self.criterion:>12}{'error':>9}")
        for row in zip(self.temperatures, self.scores, self.errors, self.reliable, strict=True):
            mark = "  best" * bool(row[0] == self.temperature) + "  unreliable" * (not row[3])
            lines.append("{:10.3g}{:12.4g}{:9.2g}".format(*row[:3]) + mark)
        return "\n".join(lines)


class _Trial(NamedTuple):
    """The log predictive density of each scored point at one temperature."""

    points: np.ndarray
    reliable: bool

    @property
    def rank(self) -> tuple[bool, float]:
        return self.reliable, float(np.nan_to_num(self.points.mean(), nan=-np.inf))


def learn_temperature(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    method: Method | None = None,
    temperatures: Sequence[float] | None = None,
    validation: float | tuple[Any, ...] | Literal["loo"] = 0.2,
    temper: Temper = "likelihood",
    batch_size: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    validation_kwargs: Mapping[str, Any] | None = None,
    num_samples: int | None = None,
    progress_bar: bool = True,
    likelihood: str | Iterable[str] | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> TemperatureSweep:
    """Fits a model at several temperatures, and keeps the fit that predicts held-out data best.

    Use it to see how the score depends on the temperature, or to choose the validation data
    yourself. If you only want a well-tempered fit, ``fit(..., temperature="learn")`` is cheaper.
    The fits of a sweep share one compilation.

    Args:
        model: A NumPyro model.
        rng_key: A JAX key. Every fit gets the same one, so that the scores vary smoothly.
        *args: The model's positional arguments, with the targets.
        method: A method from `methods`. By default it is chosen as in `fit`.
        temperatures: The temperatures to try. By default the search tries five from 0.1 to 10,
            moves outward while the best is at an end, and then tries four more around the best.
        validation: The data that scores a fit. A fraction holds out that part of the rows at
            random, and the best temperature is then fitted again on all the rows. The default is
            0.2. A tuple gives the model's arguments on held-out data, with the targets. "loo"
            scores each training point by Pareto-smoothed leave-one-out, and so holds nothing out.
        temper: What the temperature T applies to. The default, "likelihood", targets ``p(D|w)^(1/T)
            p(w)``, and "posterior" targets ``(p(D|w) p(w))^(1/T)``.
        batch_size: The number of rows in a minibatch. The default is that of `fit`.
        model_kwargs: The model's keyword arguments. By default there are none.
        validation_kwargs: The model's keyword arguments on held-out data, if ``validation`` is a
            tuple. By default they are ``model_kwargs``.
        num_samples: The number of posterior draws behind each score. The default is that of
            `Posterior.predict`.
        progress_bar: Whether to show a progress bar. The default is True.
        likelihood: The sites that are tempered and scored. By default these are the observed sites.
        mesh: Devices to spread the work over, as in `fit`. An axis named "temperatures" runs
            several fits at once. By default there is no mesh.
        checkpoint: A folder in which the fits keep their state, so that the same call resumes after
            an interruption. By default nothing is kept.

    Returns:
        A `diagnostics.TemperatureSweep`, with the best ``temperature``, its ``posterior`` and all
        the ``scores``. There is a warning if the best is at an end of the range, or is unreliable.

    Examples:
        This prior is too narrow for a slope of 2. A temperature below 1 gives the data more weight,
        but too low a temperature trusts the training rows, whose slope is 2.5, too much.

        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 0.02))
        ...     numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> sweep = bnn.learn_temperature(
        ...     model, key, x, 2.5 * x, validation=(x, 2 * x), temperatures=[0.001, 0.07, 1.0],
        ...     method=bnn.methods.laplace(), progress_bar=False,
        ... )
        >>> sweep.temperature
        0.07

    References:
        Wenzel et al., "How Good is the Bayes Posterior in Deep Neural Networks Really?", 2020.
            https://arxiv.org/abs/2002.02405

        Vehtari, Gelman and Gabry, "Practical Bayesian model evaluation using leave-one-out
            cross-validation and WAIC", 2017.
    """
    fit_key, split_key, score_key = jax.random.split(as_key(rng_key), 3)
    check_count("num_samples", num_samples, optional=True)
    grid = _checked_grid(temperatures)
    # Any T but 1 brings out the refusal of a model that has nothing to temper.
    options: dict[str, Any] = {"temperature": 2.0, "temper": temper, "likelihood": likelihood}
    with running(progress_bar, mesh, checkpoint) as runner:
        method, whole = prepare(model, args, model_kwargs, method, batch_size, runner, **options)
        runner = runner_for(runner, method, whole, fit_key)
        if not whole.likelihood:
            raise ModelError("The model has no likelihood site to score. Name one in `likelihood`.")
        require_agreement(whole, fit_key, runner)
        kwargs = model_kwargs if validation_kwargs is None else validation_kwargs
        training, held_out = _split(whole, validation, kwargs, split_key)
        tuned = with_scales(method, *with_prior_scale(whole, 1.0), fit_key, runner)
        if tuned is not whole:
            training, held_out = _split(whole := tuned, validation, kwargs, split_key)

        def fit_at(target: Target, temperature: float, own: Runner) -> Posterior:
            return run(method, at_temperature(target, temperature), fit_key, own.quiet())

        def attempt(temperature: float, own: Runner) -> tuple[_Trial, Posterior]:
            posterior = fit_at(training, temperature, own)
            return _score(posterior, held_out, score_key, num_samples), posterior

        trials, chosen, posterior = _sweep(attempt, grid, training, runner)
        posterior = posterior if training is whole else fit_at(whole, chosen, runner)
    tried = sorted(trials)
    _warn(chosen, trials)
    with np.errstate(invalid="ignore"):
        gaps = np.array([trials[t].points - trials[chosen].points for t in tried])
        errors = gaps.std(axis=1) / np.sqrt(max(gaps.shape[1] - 1, 1))
    return TemperatureSweep(
        temperature=chosen,
        posterior=posterior,
        temperatures=np.array(tried),
        scores=np.array([trials[t].points.mean() for t in tried]),
        errors=errors,
        reliable=np.array([trials[t].reliable for t in tried]),
        criterion="loo" if held_out is None else "held-out",
    )


def _sweep(
    attempt: Callable[[float, Runner], tuple[_Trial, Posterior]],
    grid: list[float] | None,
    target: Target,
    runner: Runner,
) -> tuple[dict[float, _Trial], float, Posterior]:
    """Every trial, the best temperature and its posterior."""
    trials: dict[float, _Trial] = {}
    best: tuple[float, Posterior] | None = None
    width = runner.width("temperatures")

    def run_together(group: list[float]) -> None:
        nonlocal best
        found = spread(
            "temperatures", lambda i, own: attempt(group[i], own), len(group), target, stage
        )
        for temperature, (trial, posterior) in zip(group, found, strict=True):
            trials[temperature] = trial
            if best is None or trial.rank > trials[best[0]].rank:
                best = temperature, posterior
        stage.advance(len(group))

    def ranks(temperatures: list[float]) -> list[tuple[bool, float]]:
        new = [temperature for temperature in temperatures if temperature not in trials]
        for start in range(0, len(new), width):
            run_together(new[start : start + width])
        return [trials[temperature].rank for temperature in temperatures]

    with runner.stage("temperatures", len(grid or _FIRST_GRID)) as stage:
        if grid is None:
            _search(lambda *powers: ranks([10.0**power for power in powers]))
        else:
            ranks(grid)
    assert best is not None
    return trials, *best


def _checked_grid(temperatures: Sequence[float] | None) -> list[float] | None:
    if temperatures is None:
        return None
    if np.ndim(temperatures) != 1 or not len(temperatures):
        raise ValueError(f"`temperatures` must be a list of numbers, got {temperatures!r}.")
    for temperature in temperatures:
        check_positive("temperatures", temperature)
    return sorted({float(temperature) for temperature in temperatures})


def _split(
    whole: Target, validation: object, kwargs: Mapping[str, Any] | None, rng_key: jax.Array
) -> tuple[Target, Target | None]:
    """The target to fit, and the one to score on; None for leave-one-out."""
    if isinstance(validation, str) and validation == "loo":
        jax.eval_shape(_require_no_weights, whole)
        return whole, None
    if isinstance(validation, tuple):
        if local := local_latents(whole):
            raise ModelError(
                f"Site {local[0]!r} has a latent value for each training row, which says nothing "
                "of held-out rows."
            )
        return whole, holdout.on_arguments(whole, validation, kwargs)
    if not isinstance(validation, numbers.Real):
        raise ValueError(
            '`validation` must be a fraction, a tuple of the model\'s arguments, or "loo"; got '
            f"{type(validation).__name__}."
        )
    check_fraction("validation", validation)
    try:
        return holdout.split(whole, float(validation), rng_key)
    except ModelError as error:
        raise ModelError(
            "The rows cannot be split at random. Pass held-out arguments as `validation`, or use "
            f'`validation="loo"`. The cause: {error}'
        ) from error


def _require_no_weights(target: Target) -> None:
    terms = target.terms(target.init(jax.random.key(0)))
    for name in target.likelihood:
        if not isinstance(terms[name].weight, numbers.Real) or terms[name].weight != 1:
            raise ModelError(
                f'Site {name!r} is scaled, which `validation="loo"` cannot undo. Hold out rows.'
            )


def _search(ranks: Callable[..., list[tuple[bool, float]]]) -> None:
    """Looks for the power of ten that ranks highest."""

    def rank(power: float) -> tuple[bool, float]:
        return ranks(power)[0]

    def highest(*powers: float) -> float:
        found = ranks(*powers)
        return powers[found.index(max(found))]

    top = highest(*_FIRST_GRID)
    if top in (_FIRST_GRID[0], _FIRST_GRID[-1]):
        step = _LOG_STEP * np.sign(top)
        while abs(top) < _MAX_LOG_TEMPERATURE and rank(top + step) > rank(top):
            top += step
            if rank(top)[1] - rank(top - step)[1] < _MIN_GAIN and rank(top - step)[0]:
                return
    for step in (_LOG_STEP / 2, _LOG_STEP / 4):
        top = highest(top, top - step, top + step)


def _score(
    posterior: Posterior, held_out: Target | None, rng_key: jax.Array, num_samples: int | None
) -> _Trial:
    if held_out is None and (posterior.members or [posterior])[0].record.is_point:
        raise ValueError('A point estimate has no `validation="loo"`. Hold out rows instead.')
    each = log_likelihoods(posterior, held_out, rng_key, num_samples)
    if np.isnan(each).any() or (held_out is None and not np.isfinite(each).all()):
        return _Trial(np.full(each.shape[1], np.nan), False)
    if held_out is not None:
        return _Trial(logsumexp(each, axis=0) - np.log(len(each)), True)
    points, pareto_k = leave_one_out(each, posterior.temperature)
    return _Trial(points, bool(np.mean(~(pareto_k <= _MAX_PARETO_K)) <= _MAX_UNRELIABLE_FRACTION))


def _warn(chosen: float, trials: Mapping[float, _Trial]) -> None:
    """Says when the choice is only the best of what could be seen."""
    tried = sorted(trials)
    place = tried.index(chosen)
    neighbours = [trials[t] for t in tried[max(place - 1, 0) : place + 2] if t != chosen]
    if not all(trial.reliable for trial in (trials[chosen], *neighbours)):
        message = (
            f"Scores at or next to the best temperature, {chosen:.3g}, are not reliable: a fit "
            "gave NaN, or leave-one-out has high Pareto k. For the latter, hold out rows instead."
        )
    elif len(neighbours) == 1 and trials[chosen].rank[1] - neighbours[0].rank[1] >= _MIN_GAIN:
        message = (
            f"The best temperature, {chosen:.3g}, is at the end of those tried. Try beyond it."
        )
    else:
        return
    warnings.warn(message, stacklevel=3)
