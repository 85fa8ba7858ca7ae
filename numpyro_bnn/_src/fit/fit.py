"""`fit`."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from numpyro_bnn._src.algorithms.method import Method, check_method, runner_for
from numpyro_bnn._src.data.loader import Loader, read_epoch
from numpyro_bnn._src.fit.agreement import require_agreement
from numpyro_bnn._src.fit.callbacks import Callback, Watch
from numpyro_bnn._src.fit.default import choose
from numpyro_bnn._src.fit.epochs import LoaderEpochs, with_loader
from numpyro_bnn._src.fit.padding import with_padding, without_padding
from numpyro_bnn._src.fit.tuning import Setting, is_learned, planned, prefers_learned_temperature
from numpyro_bnn._src.fit.validation import Validation
from numpyro_bnn._src.fit.warning import warn_if_unobserved, warn_of_faults
from numpyro_bnn._src.model.checks.training import STOCHASTIC, admitted
from numpyro_bnn._src.model.derived.padded import unpadded
from numpyro_bnn._src.model.minibatches import for_mesh
from numpyro_bnn._src.model.target import Reading, Target, has_small_kernels, read_model
from numpyro_bnn._src.options import as_key, check_count, check_positive
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import with_record
from numpyro_bnn._src.runtime import backend
from numpyro_bnn._src.runtime.interrupts import Interrupted
from numpyro_bnn._src.runtime.noise import fold_in
from numpyro_bnn._src.runtime.runner import Runner, running
from numpyro_bnn._src.types import Model, Temper


class _Default(float):
    """A default value that can be told from the same number given by a caller."""


_ONE = _Default(1.0)
_VALIDATION = 1004  # Folded into the key of a fit.


def fit(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    method: Method | None = None,
    temperature: Setting = _ONE,
    temper: Temper = "likelihood",
    prior_scale: Setting = 1.0,
    batch_size: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    likelihood: str | Iterable[str] | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    validation: tuple[Any, ...] | Mapping[str, Any] | None = None,
    callback: Callback | None = None,
) -> Posterior:
    """Fits a NumPyro model to its data, and returns the posterior.

    With no options it chooses a method by the size of the model and the data. For a network that
    classifies, add ``prior_scale="learn"`` and ``temperature="learn"``. Afterwards, `diagnose` says
    whether the result can be trusted.

    Args:
        model: Any NumPyro model. A discrete latent site is summed out if it is marked with
            ``infer={"enumerate": "parallel"}``, and else needs `methods.mean_field`.
        rng_key: A JAX key. The same key gives the same result.
        *args: The model's positional arguments, labels included, or one `data.Loader` of them.
        method: A method from `methods`, such as ``methods.ivon()``. By default it is the most exact
            one that is affordable, and the posterior's repr says which.
        temperature: The temperature T, by default 1, which is Bayes' rule. "learn" takes the T that
            best predicts a random fifth of the rows when the rest are fitted, and then fits all the
            rows at that T. A plain ready-made network that classifies does so unasked, on the
            posterior, if ``method`` is left out too.
        temper: What T applies to. The default, "likelihood", targets p(D|w)^(1/T) p(w), and
            "posterior" targets (p(D|w) p(w))^(1/T).
        prior_scale: A factor on the prior scale of every weight and bias, by default 1. "learn"
            gives each array of them the factor that maximises a bound on the marginal likelihood.
            A plain ready-made classifier learns its factors unasked, unless it was given a
            ``prior``. A hierarchical one infers its own scales, so "learn" changes nothing there.
        batch_size: The number of rows in a minibatch. The model need know nothing of minibatches.
            By default they are those that its own plates ask for, or that the method chooses.
        model_kwargs: The model's keyword arguments, by default none.
        progress_bar: Whether to show a progress bar, as it does by default.
        likelihood: The names of the likelihood sites. By default these are the observed sites, and
            a ``factor`` is part of the prior.
        mesh: Devices to spread the fit over, by default only one. An axis "rows" divides each
            batch, and an axis named "chains", "members" or "temperatures" divides those.
        checkpoint: A folder in which the fit keeps its state and its draws, by default none. To
            resume, repeat the same call: it ends as an unbroken fit would.
        validation: The model's arguments for other rows, as a tuple such as ``(x, y)`` or a dict by
            name, by default none. They are scored about twenty times during the fit. The progress
            bar shows the scores, and ``posterior.details["validation"]`` keeps them.
        callback: A function that is given a `Progress` at each of those checks, and stops the fit
            by returning True, as `EarlyStopping` does. In an ensemble it stops one member. By
            default there is none.

    Returns:
        The posterior. After Ctrl-C it is what there is so far, with a warning, if that is usable.
        Chains that diverged, froze or plainly disagree bring a warning too.

    Raises:
        ValueError: The data is bad, or the method cannot handle a site. The message names which.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> posterior = bnn.fit(model, key, x, 2 * x, progress_bar=False)
        >>> posterior.method
        'nuts'
        >>> round(float(posterior.sample(key, 500)["slope"].mean()), 1)
        2.0

    References:
        Wenzel et al. (2020), "How Good is the Bayes Posterior in Deep Neural Networks Really?",
        on temperatures below 1.
    """
    rng_key = as_key(rng_key)
    if not is_learned("prior_scale", prior_scale):
        check_positive("prior_scale", prior_scale)
    # Any T but 1 brings out the refusal of a model that has nothing to temper.
    searches = is_learned("temperature", temperature)
    options = {
        "temperature": 2.0 if searches else temperature,
        "temper": temper,
        "likelihood": likelihood,
    }
    loader, kwargs = next((x for x in args if isinstance(x, Loader)), None), model_kwargs
    if loader is not None:
        if len(args) > 1 or checkpoint is not None:
            raise ValueError(
                "A `data.Loader` must be the only positional argument after the key, and takes no "
                "`checkpoint`, since its epochs cannot be repeated."
            )
        args, named, size = read_epoch(loader)
        kwargs, batch_size = {**(model_kwargs or {}), **named}, batch_size or size
    with running(progress_bar, mesh, checkpoint) as runner:
        is_ours = method is None and temperature is _ONE
        check_method(method)
        borrows = mesh is None and loader is None and not (method and method.full_batch)
        reading = _read(model, args, kwargs, method, batch_size, borrows=borrows, **options)
        own_rows, restore = reading.target, partial(without_padding, reading.target)
        if loader is None:
            reading, batch_size = with_padding(reading, method, batch_size, splits_rows=searches)
        method, target = _settled(reading, method, batch_size, runner, loader is not None)
        if loader is not None:
            runner = replace(runner, epochs=LoaderEpochs(loader, target, model_kwargs))
        if validation is not None or callback is not None:
            key, given = fold_in(rng_key, _VALIDATION), unpadded(target, own_rows)
            rows = None if validation is None else Validation(given, validation, model_kwargs, key)
            runner = replace(runner, monitor=Watch(rows, callback, restore))
        if is_ours and prefers_learned_temperature(own_rows):
            # Once rows are separated, a colder likelihood hardly makes a network more confident.
            searches, target = True, replace(target, tempers_prior=np.asarray(True))
        require_agreement(target, rng_key, runner)
        warn_if_unobserved(target)
        own = runner_for(runner, method, target, rng_key, prior_scale, searches)
        work = planned(method, target, prior_scale, searches, rng_key, own)
        with backend.one_blas_thread(has_small_kernels(target)):
            posterior = restore(unless_interrupted(work))
    warn_of_faults(posterior)
    return posterior


def unless_interrupted(work: Callable[[], Posterior]) -> Posterior:
    """The posterior of ``work``, or what Ctrl-C leaves of it. With nothing, Ctrl-C goes on."""
    try:
        return work()
    except Interrupted as stop:
        if not isinstance(found := stop.result, Posterior):
            raise KeyboardInterrupt from None
        warnings.warn(
            f"The fit was interrupted at {stop.share:.0%}, and this posterior holds what there was "
            "by then. With `checkpoint`, the same call resumes a fit.",
            stacklevel=3,
        )
        return with_record(found, interrupted=stop.share)


def prepare(
    model: Model,
    args: tuple[Any, ...],
    model_kwargs: Mapping[str, Any] | None,
    method: Method | None,
    batch_size: int | None,
    runner: Runner,
    **tempering: Any,
) -> tuple[Method, Target]:
    """The method to run, and the checked target with the batches that it takes."""
    check_method(method)
    reading = _read(model, args, model_kwargs, method, batch_size, **tempering)
    return _settled(reading, method, batch_size, runner)


def _read(
    model: Model,
    args: tuple[Any, ...],
    model_kwargs: Mapping[str, Any] | None,
    method: Method | None,
    batch_size: int | None,
    **tempering: Any,
) -> Reading:
    check_count("batch_size", batch_size, optional=True)
    admits = method.admits if method else STOCHASTIC
    return read_model(model, args, model_kwargs, admits=admits, **tempering)


def _settled(
    reading: Reading,
    method: Method | None,
    batch_size: int | None,
    runner: Runner,
    has_loader: bool = False,
) -> tuple[Method, Target]:
    target = reading.settled(batch_size, method.full_batch if method else batch_size is None)
    target = with_loader(target) if has_loader else target
    method, target = choose(target, batch_size) if method is None else (method, target)
    return method, for_mesh(admitted(target, method.admits), runner.mesh)
