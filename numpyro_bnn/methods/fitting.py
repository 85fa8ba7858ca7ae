"""`fit`."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from numpyro_bnn.core.options import as_key
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Model, Temper
from numpyro_bnn.methods.method import Method
from numpyro_bnn.methods.modes import map_estimate
from numpyro_bnn.methods.samplers import nuts, sgld
from numpyro_bnn.methods.variational import ivon
from numpyro_bnn.posterior import Posterior


def fit(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    method: Method | None = None,
    temperature: Any = 1.0,
    temper: Temper = "likelihood",
    batch_size: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    likelihood: str | Iterable[str] | None = None,
) -> Posterior:
    """Fits a NumPyro model.

    Args:
        model: Any NumPyro model with continuous latent sites.
        rng_key: A JAX key. The same key gives the same result.
        *args: The model's positional arguments.
        method: One from `methods`. By default it is chosen by the size of the model and the data,
            and the posterior's repr says which.
        temperature: T.
        temper: "likelihood" targets p(D|w)^(1/T) p(w); "posterior" (p(D|w) p(w))^(1/T).
        batch_size: Rows in a minibatch. The model need know nothing of them. By default, what its
            own plates ask for.
        model_kwargs: The model's keyword arguments.
        progress_bar: Whether to show one.
        likelihood: The likelihood sites. By default these are the observed sites, and a ``factor``
            is part of the prior.

    Raises:
        ValueError: The data is bad, or the method cannot handle a site. The message names which.
    """
    rng_key = as_key(rng_key)
    if method is not None and not isinstance(method, Method):
        raise ValueError(
            f"`method` must be made by calling a factory, as in `methods.ivon()`; got {method!r}."
        )
    target = Target.from_model(
        model,
        *args,
        model_kwargs=model_kwargs,
        temperature=temperature,
        temper=temper,
        likelihood=likelihood,
        batch_size=batch_size,
        full_batch=batch_size is None if method is None else method.full_batch,
    )
    if method is None:
        method, target = _choose(target, batch_size)
    rng_key, params_key = jax.random.split(rng_key)
    return method.run(target.with_initial_params(params_key), rng_key, progress_bar)


def _choose(target: Target, batch_size: int | None) -> tuple[Method, Target]:
    """NUTS while it is quick, then SGLD while its draws are light, and then IVON."""
    size, rows = target.layout.size, target.num_observations
    if batch_size is None:
        if 0 < size <= 200 and size * rows <= 1e6:
            return nuts(), target
        target = target.try_minibatched(256 if rows > 1024 else rows)
    if size == 0:
        return map_estimate(), target
    return sgld() if size <= 20_000 else ivon(), target
