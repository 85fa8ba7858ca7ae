"""Gaussian copula process volatility (Wilson and Ghahramani, 2010)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from numpyro_bnn._src.models.base import NOISE_FLOOR
from numpyro_bnn._src.models.gp_starts import rough_scales
from numpyro_bnn._src.models.process import LATENT_ROWS, KernelName, Process, choose_inducing
from numpyro_bnn._src.models.returns import ReturnsModel
from numpyro_bnn._src.models.tables.scalers import InputScaler, TargetScaler
from numpyro_bnn._src.models.tables.table import Table, check_same_length
from numpyro_bnn._src.nn.pytree import pytree
from numpyro_bnn._src.options import check_choice, check_count

Warp = Literal["softplus", "exp"]

# A longer series needs more inducing points. By default it has one for so many rows, within limits.
_ROWS_PER_INDUCING, _MIN_INDUCING, _MAX_INDUCING = 8, 64, 256


@pytree("x_scaler", "y_scaler", "f")
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Volatility(ReturnsModel):
    """The model that `volatility` returns."""

    f: Process
    warp: Warp
    num_terms: int

    def __repr__(self) -> str:
        return f"Volatility(features={self.inputs.width}, {self.f}, warp={self.warp!r})"

    def forward(self, x: jax.Array, y: jax.Array | None = None) -> jax.Array:
        count, site = self.num_terms, self.f.site
        # Terms that started alike would stay alike.
        ones, apart = np.ones(count), np.exp(np.arange(count) - (count - 1) / 2)
        level = site("warp.level", dist.LogNormal(-math.log(count), 1.0), ones / count)
        slope = site("warp.slope", dist.LogNormal(0.0, 1.0), ones / 2)
        bend = site("warp.bend", dist.LogNormal(0.0, 2.0), apart) if self.warp != "exp" else None
        stretched = slope * self.f.values(self.x_scaler.standardise(x), None)[:, None]
        if bend is None:
            terms = jnp.exp(stretched)
        else:
            terms = jax.nn.softplus(stretched + jnp.log(bend)) / jnp.log1p(bend)
        return self._observe(NOISE_FLOOR + jnp.sum(level * terms, axis=1), y)


def volatility(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: KernelName = "rbf",
    warp: Warp = "softplus",
    num_terms: int = 1,
    ard: bool | None = None,
    num_components: int = 5,
    num_inducing: int | None = None,
) -> Volatility:
    """Builds a Gaussian copula process volatility model, for returns whose variance changes.

    Each return is N(0, g(f(x))²), where f is a Gaussian process and g is an inferred increasing
    function, the warp. Unlike `garch`, it takes uneven times and covariates, and its volatility at
    a past time uses the returns both before and after it.
    ``posterior.predict(key, x, site="volatility")`` gives g(f) in the units of ``y``, at past or
    future inputs.

    Args:
        x: The time of each row, at any spacing, with any covariates as further columns.
        y: The returns, or other numbers of mean zero. NaN marks one that is missing.
        kernel: The kernel of f: ``"rbf"`` (the default), ``"matern52"``, ``"matern32"``,
            ``"matern12"`` or ``"spectral_mixture"``.
        warp: The form of each term of g. ``"softplus"``, the default, is
            ``level log(1 + bend exp(slope f)) / log(1 + bend)``, which can be anything from
            exponential to linear. ``"exp"`` is ``level exp(slope f)``.
        num_terms: The number of terms that g sums. The default is 1, and more make it more
            flexible.
        ard: Whether each column has its own lengthscale (automatic relevance determination). By
            default it does for up to 50 columns. A spectral mixture always has one for each column.
        num_components: The number of components of a spectral mixture. The default is 5.
        num_inducing: The most inducing points of a sparse GP, or 0 for a latent value at each row.
            By default there is one for every eight rows, but at least 64 and at most 256. Above 250
            rows, a sparse GP's kernel and warp are point estimates.

    Returns:
        A NumPyro model ``model(x, y=None)``, to pass to `fit` with the same data.

    Raises:
        ValueError: If the data are empty, of unequal lengths or not numbers, ``x`` is not finite,
            or every return is zero or missing.

    Examples:
        The returns become five times as large halfway through the series:

        >>> import jax
        >>> import numpy as np
        >>> import numpyro_bnn as bnn
        >>> x = np.arange(300.0)
        >>> y = np.where(x < 150, 1, 5) * np.random.default_rng(0).normal(size=300)
        >>> model = bnn.models.volatility(x, y, num_inducing=8)
        >>> key, method = jax.random.key(0), bnn.methods.von(num_steps=100)
        >>> posterior = bnn.fit(model, key, x, y, method=method, progress_bar=False)
        >>> early, late = posterior.predict(key, np.array([50.0, 250.0]), site="volatility").mean
        >>> bool(late > 3 * early)
        True

    References:
        Wilson and Ghahramani, `Copula Processes <https://arxiv.org/abs/1006.1350>`__, 2010.
    """
    check_choice("warp", warp, get_args(Warp))
    check_count("num_terms", num_terms)
    inputs, targets = Table.of("x", x), Table.of_column("y", y, has_gaps=True)
    x, y = inputs.read(x), targets.read(y)
    check_same_length(x, y)
    x_scaler, y_scaler = InputScaler.of(x), TargetScaler.around_zero(y)
    x, is_known = x_scaler.on_host(x), ~np.isnan(y[:, 0])
    # Sparse even on few rows: whitened values in the order of time would make a sampler mix slowly.
    default = int(np.clip(len(x) // _ROWS_PER_INDUCING, _MIN_INDUCING, _MAX_INDUCING))
    inducing = choose_inducing(x, num_inducing, 0, default)
    x, sizes = x[is_known], np.sqrt(np.abs(y[is_known]) / y_scaler.std)
    scales = rough_scales(x, sizes, inducing)
    options: dict[str, Any] = {"kernel": kernel, "ard": ard, "num_components": num_components}
    f = Process.of("f", x, sizes, scales, inducing, **options)
    return Volatility(
        inputs=inputs,
        targets=targets,
        x_scaler=x_scaler,
        y_scaler=y_scaler,
        f=replace(f, is_point=False) if len(is_known) <= LATENT_ROWS else f,
        warp=warp,
        num_terms=num_terms,
    )
