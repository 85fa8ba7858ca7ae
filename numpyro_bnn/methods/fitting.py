"""`fit`."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from numpyro_bnn.core.options import as_key
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Model, Temper
from numpyro_bnn.methods.default import choose
from numpyro_bnn.methods.method import Method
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
        model: Any NumPyro model. Discrete latent sites need `methods.mean_field`.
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
    options = {"temperature": temperature, "temper": temper, "likelihood": likelihood}
    method, target = prepare(model, args, model_kwargs, method, batch_size, **options)
    return run(method, target, rng_key, progress_bar)


def check_method(method: Any) -> None:
    """Checks the optional argument of that name."""
    if method is not None and not isinstance(method, Method):
        raise ValueError(
            f"`method` must be made by calling a factory, as in `methods.ivon()`; got {method!r}."
        )


def prepare(
    model: Model,
    args: tuple[Any, ...],
    model_kwargs: Mapping[str, Any] | None,
    method: Method | None,
    batch_size: int | None,
    **tempering: Any,
) -> tuple[Method, Target]:
    """The method to run, and the checked target with the batches that it takes."""
    check_method(method)
    target = Target.from_model(
        model,
        *args,
        model_kwargs=model_kwargs,
        batch_size=batch_size,
        full_batch=batch_size is None if method is None else method.full_batch,
        admits=method.admits if method else (),
        **tempering,
    )
    return choose(target, batch_size) if method is None else (method, target)


def run(method: Method, target: Target, rng_key: jax.Array, progress_bar: bool) -> Posterior:
    """Runs a method from a start that the key decides."""
    rng_key, params_key = jax.random.split(rng_key)
    return method.run(target.with_initial_params(params_key), rng_key, progress_bar)
