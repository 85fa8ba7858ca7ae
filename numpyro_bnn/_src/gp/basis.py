"""The Hilbert-space approximation of a Gaussian process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.ad_checkpoint import checkpoint_name
from numpy.typing import ArrayLike
from numpyro.contrib.hsgp import laplacian, spectral_densities

from numpyro_bnn._src.gp import sites
from numpyro_bnn._src.gp.kernels.stationary import SMOOTHNESS, Radial
from numpyro_bnn._src.model.processes.messages import Check, enter
from numpyro_bnn._src.options import check_count, check_positive

# The basis is compared with the kernel at this many points. It is reported if their covariances
# differ by more than this fraction of the variance.
_CHECKED_POINTS, _MAX_COVARIANCE_ERROR = 17, 0.1
# How far outside the domain an input may lie, in half-widths, so that rounding is no error.
_DOMAIN_TOLERANCE = 1e-4
# The square root of a spectral density that has underflowed to zero has no derivative.
_MIN_DENSITY = 1e-20


class _Basis(NamedTuple):
    """The kernel and the domain's ends, which define the basis. Prediction uses the fitted ones."""

    kernel: Radial
    inputs: tuple[jax.Array, jax.Array]

    def as_function(self, *_: Any) -> _Basis:
        """Its weights are a whole function already."""
        return self


def hsgp(
    name: str,
    kernel: Radial,
    x: ArrayLike,
    domain: tuple[ArrayLike, ArrayLike],
    *,
    num_basis: int | Sequence[int] = 64,
    margin: float = 0.5,
    mean: ArrayLike = 0.0,
    num_outputs: int | None = None,
) -> jax.Array:
    """A Gaussian process on a box, approximated by Hilbert-space basis functions.

    Use it for a long series, or for other data with many rows and up to three features. The cost is
    linear in the rows, and it works with minibatches and with any likelihood. The weights of
    NumPyro's basis functions are the standard normal site ``"<name>.whitened"``. `diagnose` reports
    a basis that does not reproduce the kernel's covariance.

    Args:
        name: The name of the deterministic site that holds the function's values.
        kernel: An RBF or a Matérn kernel from `gp.kernels`. For a sum of kernels, add the results
            of several calls.
        x: The inputs, of shape (rows,) or (rows, features).
        domain: The pair ``(low, high)``, each a number or one for each feature. It must cover every
            input, including those that you will predict at: an input outside it is an error.
        num_basis: The number of basis functions along each feature, or one such number for each.
            The default is 64. Raise it if the lengthscale is short against the domain.
        margin: How far the basis reaches beyond each side of the domain, as a fraction of half its
            width. The default is 0.5. Raise it if the lengthscale is long.
        mean: The GP's prior mean, which must broadcast against the result. The default is 0.
        num_outputs: The number of independent GPs that share the kernel, such as one for each logit
            of a softmax. By default there is one, and the result has no axis for it.

    Returns:
        The function's values, of shape (rows,) or (rows, num_outputs).

    References:
        Solin and Särkkä, "Hilbert space methods for reduced-rank Gaussian process regression",
        2020.

        Riutort-Mayol et al., "Practical Hilbert space approximate Bayesian Gaussian processes for
        probabilistic programming", 2023.
    """
    context, x = enter(name), sites.as_rows(name, "x", x)
    if type(kernel) not in SMOOTHNESS:
        raise ValueError(
            f"`kernel` of the GP {name!r} must be RBF or Matérn, got {type(kernel).__name__}. For "
            "a sum, add the results of several `gp.hsgp`."
        )
    check_positive("margin", margin)
    low, high = _ends(name, domain, x.shape[1:])
    counts: Any = list(num_basis) if isinstance(num_basis, Iterable) else [num_basis] * len(low)
    if len(counts) != len(low):
        raise ValueError(f"`num_basis` has {len(counts)} entries for {len(low)} features.")
    for count in counts:
        check_count("num_basis", count)
    kernel, (low, high) = basis = context.given or _Basis(kernel, (low, high))
    half = (high - low) / 2
    weights = _spectrum(kernel, counts, half, 1 + margin)

    def features(points: jax.Array) -> jax.Array:
        return laplacian.eigenfunctions(points, 1.0 + margin, counts) * weights

    points = (x - low) / half - 1
    excess = jnp.abs(points).max(axis=1) - 1
    outside = Check(
        excess.max(),
        "outside_domain",
        _DOMAIN_TOLERANCE,
        f"The GP {name!r} has an input outside its `domain`.",
        "Fit it with a domain that covers every input to be predicted.",
        is_fatal=True,
    )
    if not isinstance(excess, jax.core.Tracer) and outside.value > outside.limit:
        raise ValueError(f"{outside.message} {outside.advice}")
    design = jnp.where(excess[:, None] > outside.limit, jnp.nan, features(points))
    shape = (len(weights), *sites.output_shape(num_outputs))
    values = jnp.matmul(design, sites.sample_whitened(name, "basis", shape), precision="highest")
    # Half the diagonal of the box, and a step from each of its points.
    line = jnp.linspace(-1, 0, _CHECKED_POINTS)[:, None] * jnp.ones(len(low))
    line = jnp.vstack([line, line + jnp.minimum(kernel.lengthscale / half, 1)])
    error = _gram(features(line)) - kernel(line * half)
    missed = Check(
        jnp.abs(error).max() / kernel.variance,
        "basis_too_small",
        _MAX_COVARIANCE_ERROR,
        f"The basis of the GP {name!r} misses its covariance by {{:.0%}} of the variance.",
        "Raise `num_basis` if the lengthscale is short against the domain, and else `margin`.",
    )
    coarse = sites.resolution_check(name, kernel, x)
    context.record(basis, lambda: _gram(design), outside, missed, coarse)
    return numpyro.deterministic(
        name, sites.broadcast_argument(name, "mean", mean, values.shape) + values
    )


def _gram(design: jax.Array) -> jax.Array:
    return jnp.matmul(design, design.T, precision="highest")


def _ends(
    name: str, domain: tuple[ArrayLike, ArrayLike], row_shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    if len(row_shape) != 1 or not hasattr(domain, "__len__") or len(domain) != 2:
        raise ValueError(
            f"The GP {name!r} needs inputs of shape (rows, features), and a `domain` (low, high)."
        )
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(domain))
    if not is_traced and not np.all(np.asarray(domain[0]) < np.asarray(domain[1])):
        raise ValueError(f"`domain` of the GP {name!r} must have low < high, got {domain}.")
    low, high = (sites.broadcast_argument(name, "domain", end, row_shape) for end in domain)
    return low, high


def _spectrum(kernel: Radial, counts: list[int], half: jax.Array, reach: float) -> jax.Array:
    """The root of each basis function's variance, on a box whose half-widths are scaled to 1."""
    smoothness, size = SMOOTHNESS[type(kernel)], len(counts)
    options = {"alpha": 1.0, "length": kernel.lengthscale / half, "ell": reach, "m": counts}
    if smoothness is None:
        density = spectral_densities.diag_spectral_density_squared_exponential(**options, dim=size)
    else:
        density = spectral_densities.diag_spectral_density_matern(smoothness, **options, dim=size)
    scales = jnp.sqrt(kernel.variance * jnp.maximum(density, _MIN_DENSITY))
    return checkpoint_name(scales, "covariance")
