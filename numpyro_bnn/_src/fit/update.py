"""`update`."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from numpyro_bnn._src.algorithms.method import Method, check_method, run_from, runner_for
from numpyro_bnn._src.algorithms.vi.ivon import ivon
from numpyro_bnn._src.algorithms.vi.von import von
from numpyro_bnn._src.distributions import Dense, Gaussian
from numpyro_bnn._src.fit.agreement import require_agreement
from numpyro_bnn._src.fit.fit import unless_interrupted
from numpyro_bnn._src.fit.warning import warn_of_faults
from numpyro_bnn._src.model.base import EarlierPosterior
from numpyro_bnn._src.model.checks.training import admitted, with_training
from numpyro_bnn._src.model.dependence import data_sites
from numpyro_bnn._src.model.derived import holdout
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.minibatches import for_mesh, minibatched
from numpyro_bnn._src.model.processes.bases import covariance_sites, require_same_bases
from numpyro_bnn._src.options import as_key, check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import (
    check_posterior,
    gaussian_of,
    refreshed,
    with_record,
)
from numpyro_bnn._src.runtime.runner import running


def update(
    posterior: Posterior,
    rng_key: jax.Array,
    *args: Any,
    method: Method | None = None,
    forgetting: float = 0.0,
    batch_size: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Posterior:
    """Fits new data with an earlier Gaussian posterior as the prior. The old data is not used.

    The model, the factors on its prior, the temperature and the likelihood sites stay as they were,
    learned or not. The fit starts from the old posterior, and so do the ``param`` sites.

    Args:
        posterior: A posterior that holds a `Gaussian`.
        rng_key: A JAX key.
        *args: The model's positional arguments, on the new data.
        method: Any method of `fit`. By default it is the one that made ``posterior``, with its
            default options.
        forgetting: How much less the old rows count, from 0, the default, to 1. The prior is the
            old posterior to the power ``1 - forgetting``, times the model's own prior to the power
            ``forgetting``. Raise it if the data drifts.
        batch_size: The number of rows in a minibatch, by default as in the old fit.
        model_kwargs: The model's keyword arguments, by default none.
        progress_bar: Whether to show a progress bar, as it does by default.
        mesh: Devices to spread the fit over, as for `fit`.
        checkpoint: A folder from which the same call resumes, as for `fit`.

    Returns:
        The posterior given the old data and the new.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> options = {"method": bnn.methods.laplace(), "progress_bar": False}
        >>> first = bnn.fit(model, key, x, 2 * x, **options)
        >>> both = bnn.update(first, key, x, 3 * x, progress_bar=False)
        >>> round(float(both.distribution.mean[0]), 1)
        2.5
    """
    rng_key = as_key(rng_key)
    check_posterior(posterior, "posterior")
    check_method(method)
    check_count("batch_size", batch_size, optional=True)
    if not isinstance(forgetting, numbers.Real) or not 0 <= float(forgetting) <= 1:
        raise ValueError(f"`forgetting` must lie from 0 to 1, got {forgetting!r}.")
    if not args and not model_kwargs:
        raise ValueError("Pass the model's arguments on the new data.")
    current = refreshed(posterior)
    old, gaussian = current.target, gaussian_of(current, "posterior")
    ignored = [name for name in data_sites(old) if name not in old.likelihood]
    if ignored or not old.likelihood:
        raise ModelError(
            f"The sites {ignored or list(old.structure.names('factor'))} count as prior, so new "
            "data in them would be ignored. Name them in `likelihood` in the first fit."
        )
    method = method or posterior.record.next_method(posterior) or _by_structure(gaussian)
    earlier = EarlierPosterior(gaussian, np.asarray(forgetting, old.temperature.dtype))
    # Under another kernel a GP's whitened values would stand for another function.
    frozen = tuple(name for name in covariance_sites(old) if name in old.params)
    target = holdout.on_arguments(replace(old, earlier=earlier, frozen=frozen), args, model_kwargs)
    require_same_bases(old, target)
    if old.training:
        target = admitted(with_training(target), method.admits)
    if missing := [name for name in old.call.names if name not in target.call.names]:
        raise ValueError(f"The first fit was given `{missing[0]}`. Pass it here too.")
    if not method.full_batch:
        usual = old.batching.batch_size if old.batching else None
        target = minibatched(target, batch_size or usual)
    with running(progress_bar, mesh, checkpoint) as runner:
        target = for_mesh(target, runner.mesh)
        require_agreement(target, rng_key, runner)
        runner = runner_for(runner, method, target, rng_key)
        result = unless_interrupted(lambda: run_from(method, target, rng_key, runner))
    warn_of_faults(result)
    count = (posterior.record.forgettings or 0) + bool(forgetting)
    return with_record(result, learned=posterior.record.learned, forgettings=count)


def _by_structure(gaussian: Gaussian) -> Method:
    """The method for a Gaussian whose record names none, as that of a user's own method may not."""
    return von() if isinstance(gaussian.structure, Dense) else ivon()
