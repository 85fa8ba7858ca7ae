"""What `fit` takes as a method."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, is_dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_bnn._src.distributions import Draws
from numpyro_bnn._src.model.derived import statistics
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.runtime.identity import Identity, identify
from numpyro_bnn._src.runtime.interrupts import concluding
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.runtime.sources import digest

Run = Callable[[Target, jax.Array, Runner], Posterior]


@dataclass(frozen=True)
class Method:
    """A way to fit a model, as `fit` takes it. The functions of `methods` make these.

    Attributes:
        name: What it is called.
        run: ``run(target, rng_key, progress_bar)`` fits a `Target` and returns a `Posterior`.
            ``progress_bar`` is true or false as in `fit`. If it is passed on to another method's
            ``run``, it carries the fit's mesh and checkpoint there too.
        full_batch: Whether it needs all the data at each step, by default not. `fit` then ignores
            ``batch_size`` and the model's own subsampling.
        admits: What it takes in a model and most methods do not, as in `Target.from_model`.
            By default there is nothing.
    """

    name: str
    run: Callable[[Target, jax.Array, Any], Posterior] = field(repr=False)
    _: KW_ONLY
    full_batch: bool = False
    admits: tuple[str, ...] = ()


@dataclass(frozen=True)
class Algorithm:
    """The ``run`` of one of the library's own methods, whose functions take a `Runner`.

    Attributes:
        run: The fit itself.
        brief: A cheaper fit that ranks temperatures as it does, if there is one.
        with_scales: A fit that learns the factors on the prior as it goes, if there is one.
        learn_scales: Gives a target those factors, if the usual pilot fit does not suit.
        samples_scales: Whether it finds the scale sites of a network's priors with no pilot fit.
        takes_padding: Whether masked rows leave its result as it is. They do not if it reads the
            number of rows for more than its step sizes and the length of its run.
        is_quick: Whether it ends so soon on few rows that they may be padded twice as far.
    """

    run: Run
    brief: Run | None = None
    with_scales: Run | None = None
    learn_scales: Callable[[Target, jax.Array], Target] | None = None
    samples_scales: bool = False
    takes_padding: bool = False
    is_quick: bool = False

    def __call__(
        self, target: Target, rng_key: jax.Array, progress_bar: bool | Runner
    ) -> Posterior:
        runner = progress_bar if isinstance(progress_bar, Runner) else Runner(bool(progress_bar))
        return self.run(target, rng_key, runner)


class Snapshot(NamedTuple):
    """A fit in the middle of its run.

    Attributes:
        posterior: What validation rows score.
        whole: Computes the method's own result at this step, if that is more and costs more.
    """

    posterior: Posterior
    whole: Callable[[], Posterior] | None = None


def takes_padding(method: Method) -> bool:
    """Whether `fit` may pad the rows for it."""
    return isinstance(method.run, Algorithm) and method.run.takes_padding


def taking_padding(method: Method) -> Method:
    """One of the library's own methods, marked as one whose rows may be padded."""
    assert isinstance(method.run, Algorithm)
    return replace(method, run=replace(method.run, takes_padding=True))


def brief(method: Method) -> Method:
    """The method that scores temperatures for this one."""
    cheaper = method.run.brief if isinstance(method.run, Algorithm) else None
    return method if cheaper is None else replace(method, run=Algorithm(cheaper))


def run(method: Method, target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
    """Runs a method from a start that the key decides."""
    rng_key, params_key = split(rng_key, 2)
    return run_from(method, target.with_initial_params(params_key), rng_key, runner)


def run_from(method: Method, target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
    """Runs a method from the target's own ``param`` sites, under any monitor."""

    def work(own: Runner) -> Posterior:
        return concluding(lambda: method.run(target, rng_key, own), with_statistics, Posterior)

    return runner.monitor.watching(work, runner) if runner.monitor else work(runner)


def with_statistics(posterior: Posterior) -> Posterior:
    """The posterior with the statistics of its batch norms at its mean, or at its last draw."""
    target, held = posterior.target, posterior.distribution
    if posterior.members or not statistics.has_statistics(target):
        return posterior
    vector = held.values[0, -1] if isinstance(held, Draws) else held.mean
    found = statistics.pooled(target, target.layout.unravel(np.asarray(vector)))
    return replace(posterior, target=target.with_params(found))


def runner_for(
    runner: Runner, method: Method, target: Target, rng_key: jax.Array, *options: Any
) -> Runner:
    """The runner of a whole fit. Refuses a checkpoint that was written for other arguments."""

    def identity() -> Identity:
        given = list(_settings((method, options), set()))
        words = [repr(x) for x in given if not hasattr(x, "dtype")]
        arrays = [x for x in given if hasattr(x, "dtype")]
        program = f"{target.call.fingerprint}{target.training or ''}"
        text = f"{words}{program}{digest((target.call, target.temperature))}"
        return identify(text, (arrays, rng_key, target.params, target.earlier))

    return runner.of_method(method.name, identity)


def _settings(x: Any, seen: set[int]) -> Iterator[Any]:
    """The numbers, words and arrays in a method's options, which its functions close over."""
    if x is None or isinstance(x, str | int | float | np.generic | np.ndarray | jax.Array):
        yield x
        return
    parts: Any = ()
    if isinstance(x, Posterior):
        parts = [x.distribution.mean]
    elif isinstance(x, Mapping | tuple | list):
        parts = [x[name] for name in sorted(x, key=str)] if isinstance(x, Mapping) else x
    elif isinstance(x, partial):
        parts = x.func, x.args, x.keywords
    elif is_dataclass(x) and not isinstance(x, type | Target):
        parts = [getattr(x, each.name, None) for each in fields(x)]
    elif isinstance(x, FunctionType) and str(x.__module__).startswith("numpyro_bnn."):
        parts = [] if id(x) in seen else inspect.getclosurevars(x).nonlocals.values()
        seen.add(id(x))
    for part in parts:
        yield from _settings(part, seen)


def check_method(method: Any) -> None:
    """Checks the optional argument of that name."""
    if method is not None and not isinstance(method, Method):
        raise ValueError(
            f"`method` must be made by calling a factory, as in `methods.ivon()`; got {method!r}."
        )
