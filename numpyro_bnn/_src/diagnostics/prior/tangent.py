"""The neural tangent kernel of a finite model."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_bnn._src.diagnostics.prior.limits import bind_rows, function_values
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.families import is_real, unwrap
from numpyro_bnn._src.model.sites import Site, Structure, fresh_draw
from numpyro_bnn._src.model.tracing import run
from numpyro_bnn._src.options import as_key
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Message, Model, Trace


def empirical_ntk(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    values: Mapping[str, ArrayLike] | None = None,
    prior_scaled: bool = True,
    output: int | None = None,
    site: str | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """Computes the neural tangent kernel of a finite model, at one setting of its weights.

    The entry for two rows is the inner product of their outputs' gradients with respect to the
    weights. The weights are the ``param`` sites and the latent sites that range over all real
    numbers. Other sites, such as the scale of a prior, are held fixed. The output is the function
    that `prior_covariance` defines.

    No Jacobian is stored. Each row and output takes one backward and one forward pass over all the
    rows, so the time is quadratic in the rows and the memory is that of one gradient.

    Args:
        model: A NumPyro model with proper priors.
        rng_key: A JAX key for the sites that are drawn from the prior.
        *args: The model's arguments. The targets may be left out.
        values: The values at which to take the gradients, by site name, such as one posterior draw.
            Sites that it leaves out, which by default are all of them, are drawn from their priors.
        prior_scaled: Whether each latent weight is measured in its prior's standard deviations. The
            default is True, which gives the kernel that tends to `gp.kernels.NTK` as a network
            widens.
        output: The index of one of a row's outputs. By default the kernel is the average over them.
        site: The site that holds the output, with the same default as in `prior_covariance`.
        model_kwargs: The model's keyword arguments. By default there are none.

    Returns:
        A matrix of shape (rows, rows).

    References:
        Jacot, Gabriel and Hongler, "Neural Tangent Kernel: Convergence and Generalization in Neural
            Networks", 2018. https://arxiv.org/abs/1806.07572
    """
    rng_key = as_key(rng_key)
    prior = bind_rows(model, args, model_kwargs, site)
    given = _checked(values or {}, prior.structure)
    names = tuple(n for n in prior.structure.names("latent", "param") if n != prior.site.name)
    kernel, has_variance = _tangent_kernel(
        prior.call, rng_key, given, names, prior.observed, prior.site, bool(prior_scaled), output
    )
    for name, is_finite in has_variance.items():
        if not is_finite:
            raise ValueError(
                f"The prior of site {name!r} has no finite variance. Pass `prior_scaled=False`."
            )
    matrix = np.asarray(kernel, float)
    if not np.isfinite(matrix).all():
        raise ValueError(
            f"Site {prior.site.name!r} has NaN or infinite gradients. Check the inputs and "
            "`values`, or narrow the priors."
        )
    return (matrix + matrix.T) / 2


def _checked(values: Mapping[str, ArrayLike], structure: Structure) -> dict[str, jax.Array]:
    names = structure.names("latent", "param")
    for name, value in values.items():
        if name not in structure.by_name:
            raise ValueError(f"`values` has {name!r}, which is not one of the sites {list(names)}.")
        if name in names and np.shape(value) != structure.by_name[name].shape:
            raise ValueError(
                f"`values[{name!r}]` has shape {np.shape(value)}, but the site has shape "
                f"{structure.by_name[name].shape}. Pass one draw."
            )
    return {name: jnp.asarray(value) for name, value in values.items() if name in names}


@compiled
def _tangent_kernel(
    call: Call,
    rng_key: jax.Array,
    given: dict[str, jax.Array],
    names: tuple[str, ...],
    observed: tuple[str, ...],
    site: Site,
    prior_scaled: bool,
    output: int | None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    def trace(values: Mapping[str, ArrayLike]) -> Trace:
        def choose(msg: Message) -> ArrayLike | None:
            if msg["type"] == "sample" and msg["name"] in observed:
                return fresh_draw(msg)
            return values.get(msg["name"]) if msg["type"] in ("sample", "param") else None

        return run(call, choose, rng_key)

    drawn = trace(given)
    point = {name: drawn[name]["value"] for name in names}
    weights = {n: jnp.asarray(point[n], float) for n in names if _is_weight(drawn[n])}
    variances = {name: _variance(drawn[name]) if prior_scaled else 1.0 for name in weights}

    def outputs(weights: dict[str, jax.Array]) -> jax.Array:
        msg = trace(point | weights)[site.name]
        if msg["type"] == "deterministic":
            found = jnp.asarray(msg["value"], float).reshape(site.shape[0], -1)
        else:
            found = function_values(unwrap(msg["fn"]), site)
        if output is not None and output not in range(found.shape[1]):
            raise ValueError(
                f"`output` must count from 0 among the {found.shape[1]} outputs of site "
                f"{site.name!r}, got {output!r}."
            )
        return found if output is None else found[:, int(output), None]

    at_point, forward = jax.linearize(outputs, weights)
    backward = jax.linear_transpose(forward, weights)

    def column(row: jax.Array) -> jax.Array:
        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            (gradient,) = backward(jnp.zeros_like(at_point).at[row, index].set(1))
            return total + forward({n: g * variances[n] for n, g in gradient.items()})[:, index]

        return jax.lax.fori_loop(0, at_point.shape[1], add, jnp.zeros_like(at_point[:, 0]))

    kernel = jax.lax.map(column, jnp.arange(len(at_point))) / at_point.shape[1]
    return kernel, {name: jnp.isfinite(v).all() for name, v in variances.items()}


def _is_weight(msg: Message) -> bool:
    return msg["type"] == "param" or is_real(msg["fn"])


def _variance(msg: Message) -> jax.Array | float:
    try:
        return 1.0 if msg["type"] == "param" else msg["fn"].variance
    except NotImplementedError:
        return jnp.nan
