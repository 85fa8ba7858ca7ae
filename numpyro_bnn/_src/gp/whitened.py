"""Gaussian processes whose whitened values, at the data or at inducing inputs, are latent."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpy.typing import ArrayLike

from numpyro_bnn._src.gp import sites
from numpyro_bnn._src.gp.cholesky import factorize
from numpyro_bnn._src.gp.conditional import Conditional, covariance
from numpyro_bnn._src.gp.kernels import KernelLike, as_kernel
from numpyro_bnn._src.model.processes.messages import Context, Kind, enter


def latent(
    name: str,
    kernel: KernelLike,
    x: ArrayLike,
    *,
    mean: ArrayLike = 0.0,
    num_outputs: int | None = None,
) -> jax.Array:
    """The values of a Gaussian process at ``x``, for use in any likelihood.

    The values are the Cholesky factor of the kernel matrix times the standard normal site
    ``"<name>.whitened"``. `Posterior.predict` draws the function at new inputs, given its values at
    the training inputs. The cost is cubic in the rows, and minibatches are not possible. For more
    rows, see `sparse`, and for normal noise, see `marginal`.

    Args:
        name: The name of the deterministic site that holds the function's values.
        kernel: The covariance function, from `gp.kernels` or from tinygp.
        x: The inputs, with rows first. They may be the features that a network computes.
        mean: The GP's prior mean, which must broadcast against the result. The default is 0.
        num_outputs: The number of independent GPs that share the kernel, such as one for each logit
            of a softmax. By default there is one, and the result has no axis for it.

    Returns:
        The function's values, of shape (rows,) or (rows, num_outputs).

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.
    """
    context, x = enter(name), sites.as_rows(name, "x", x)
    order = _coarse_to_fine(len(x))
    conditional = _conditional(context, "latent", kernel, x[order], x, num_outputs)
    if context.given is None:
        values = jnp.matmul(conditional.root, conditional.whitened, precision="highest")[
            np.argsort(order)
        ]
    else:
        values = conditional.draw(x, context)
    return numpyro.deterministic(
        name, sites.broadcast_argument(name, "mean", mean, values.shape) + values
    )


def sparse(
    name: str,
    kernel: KernelLike,
    x: ArrayLike,
    inducing: ArrayLike,
    *,
    mean: ArrayLike = 0.0,
    num_outputs: int | None = None,
) -> jax.Array:
    """The values of a sparse Gaussian process at ``x``, for many rows and any likelihood.

    Only the function's values at the inducing inputs are latent, as the standard normal site
    ``"<name>.whitened"``. For n rows and m inducing inputs the cost is n m², and minibatches work.

    Given the inducing values, each row has a normal residual. This library's inference averages the
    log likelihood over it, so a variational fit maximises the bound of Hensman et al. (2015). For
    that, each row of the likelihood must read only one row of the result. Under NumPyro's own
    inference the residuals are instead the latent site ``"<name>.residual"``.

    Args:
        name: The name of the deterministic site that holds the function's values.
        kernel: The covariance function, from `gp.kernels` or from tinygp.
        x: The inputs, with rows first. They may be the features that a network computes.
        inducing: The inducing inputs, whose rows have the shape of those of ``x``. To learn them,
            pass the value of a ``numpyro.param``. `diagnose` says if there are too few.
        mean: The GP's prior mean, which must broadcast against the result. The default is 0.
        num_outputs: The number of independent GPs that share the kernel, such as one for each logit
            of a softmax. By default there is one, and the result has no axis for it.

    Returns:
        The function's values, of shape (rows,) or (rows, num_outputs).

    References:
        Hensman, Matthews and Ghahramani, `Scalable Variational Gaussian Process Classification
        <https://arxiv.org/abs/1411.2005>`__, 2015.
    """
    context, x = enter(name), sites.as_rows(name, "x", x)
    inducing = sites.as_rows(name, "inducing", inducing)
    values = _conditional(context, "sparse", kernel, inducing, x, num_outputs).draw(x, context)
    return numpyro.deterministic(
        name, sites.broadcast_argument(name, "mean", mean, values.shape) + values
    )


def _coarse_to_fine(count: int) -> np.ndarray:
    """The rows in the order of their bit-reversed numbers.

    On sorted rows each whitened value moves all that follow, by an amount that changes with the
    lengthscale, and a sampler mixes several times more slowly.
    """
    bits = np.arange(count)[:, None] >> np.arange(count.bit_length()) & 1
    return np.lexsort(bits.T[::-1])


def _conditional(
    context: Context,
    kind: Kind,
    kernel: KernelLike,
    inputs: jax.Array,
    x: jax.Array | np.ndarray,
    num_outputs: int | None,
) -> Conditional:
    """Declares the latent site. To predict, the kernel and the inputs are those of the fit."""
    name, conditional = context.name, context.given
    if conditional is not None:
        sites.sample_whitened(name, kind, conditional.shape)
        context.record(conditional, lambda: conditional.kernel(x))
        return conditional
    kernel = as_kernel(kernel)
    factor = factorize(covariance(kernel, inputs))
    checks = *sites.factor_checks(name, factor), sites.resolution_check(name, kernel, inputs)
    whitened = sites.sample_whitened(name, kind, (len(inputs), *sites.output_shape(num_outputs)))
    conditional = Conditional(kernel, inputs, factor.root, whitened, factor.added)
    context.record(conditional, lambda: kernel(x), *checks)
    return conditional
