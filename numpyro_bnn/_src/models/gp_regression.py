"""A ready-made Gaussian process for continuous targets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from numpyro_bnn._src.gp import kernels
from numpyro_bnn._src.gp.marginal import marginal
from numpyro_bnn._src.models.base import NOISE_FLOOR, NumberModel
from numpyro_bnn._src.models.gp_starts import Scales, inducing_points, rough_scales
from numpyro_bnn._src.models.process import (
    LATENT_ROWS,
    KernelName,
    Process,
    choose_inducing,
    deep_layers,
)
from numpyro_bnn._src.models.tables.encoding import Encoding
from numpyro_bnn._src.models.tables.scalers import InputScaler, TargetScaler
from numpyro_bnn._src.models.tables.table import Table, check_same_length
from numpyro_bnn._src.nn.pytree import pytree
from numpyro_bnn._src.options import check_choice

Noise = Literal["constant", "additive", "multiplicative"]

# Up to this many rows, the cubic cost of exact regression is affordable.
_EXACT_ROWS = 1500
# The default inducing points above that. Noise that varies needs a second GP, and so gets fewer.
_INDUCING, _HETEROSCEDASTIC_INDUCING = 256, 128
# The most inducing points of the noise's GP, which starts from a long lengthscale.
_NOISE_INDUCING = 32
# The prior standard deviation of that GP's log amplitude. More leaves a sampler a narrow funnel.
_NOISE_AMPLITUDE_SPREAD = 0.5


@pytree("x_scaler", "y_scaler", "f", "h", "noise_start")
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GPRegression(NumberModel):
    """The model that `gp_regression` returns."""

    noise: Noise
    f: Process
    h: Process | None
    noise_start: np.ndarray

    def __repr__(self) -> str:
        return f"GPRegression(features={self.inputs.width}, {self.f}, noise={self.noise!r})"

    def forward(self, x: jax.Array, y: jax.Array | None = None) -> jax.Array:
        x, f = self.x_scaler.standardise(x), self.f
        mean, std = jnp.asarray(self.y_scaler.mean), jnp.asarray(self.y_scaler.std)
        noise = NOISE_FLOOR + f.site("noise", dist.LogNormal(-1.5, 1.5), self.noise_start)
        is_product = self.noise == "multiplicative"
        if is_product:  # The level from which the signal swells need not be the targets' mean.
            mean += std * f.site("baseline", dist.Normal(), 0.0)
        gain = jnp.ones(())
        if self.h is not None:
            gain = NOISE_FLOOR / noise + jax.nn.softplus(self.h.values(x, 1.0)) / math.log(2)
        scale = numpyro.deterministic("noise_scale", std * noise * gain)

        if f.is_sparse:
            loc = mean + std * f.values(x, 1.0) * (gain if is_product else 1.0)
            with numpyro.plate("data", len(x)):
                return numpyro.sample("y", dist.Normal(loc, scale), obs=y)
        kernel, x = std**2 * f.covariance(x.shape[1], 1.0), f.features(x)[0]
        if is_product:
            kernel = kernel.on_columns(slice(-1)) * kernels.Linear().on_columns(-1)
            x = jnp.column_stack([x, gain])
        with numpyro.handlers.infer_config(config_fn=lambda _: {"dims": ("data",)}):
            return marginal("y", kernel, x, scale, obs=y, mean=mean)


def gp_regression(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: KernelName = "matern52",
    noise: Noise = "constant",
    ard: bool | None = None,
    num_components: int = 5,
    num_inducing: int | None = None,
    hidden: Sequence[int] | None = None,
    num_features: int = 2,
) -> GPRegression:
    """Builds a Gaussian process regression, with priors on the kernel and the noise.

    The GP sees standardised data, but the observed site ``"y"`` and the deterministic site
    ``"noise_scale"`` are in the units of ``y``. The model keeps the data's means, standard
    deviations and column names, its starting values and any inducing inputs.

    Args:
        x: The training inputs, as for `regression`. In a table of several columns, a strongly
            skewed one is put on a log scale.
        y: The training targets, one number for each row.
        kernel: ``"matern52"`` (the default), ``"matern32"``, ``"matern12"``, ``"rbf"``, or
            ``"spectral_mixture"`` for patterns that repeat, which starts from the data's spectrum.
            In an exact GP of one column, a line and a random walk are added to it for the trend.
        noise: ``"constant"``, the default, for one noise level. If the noise varies with the
            inputs, pass ``"additive"`` for N(f, g²), or ``"multiplicative"`` for N(baseline + f g,
            g²), in which the signal grows with the noise. Here g is the softplus of a second GP,
            times an inferred level.
        ard: Whether each column has its own lengthscale (automatic relevance determination). By
            default it does for up to 50 columns. A spectral mixture always has one for each column.
        num_components: The number of components of a spectral mixture. The default is 5.
        num_inducing: The most inducing points of a sparse GP, or 0 for an exact GP. By default the
            GP is exact up to 1,500 rows, and then has 256 points. If the noise varies, it is exact
            up to 250 rows, and then has 128. A sparse GP's hyperparameters are point estimates.
        hidden: For a deep kernel, the sizes of the hidden layers of a network ``"net"`` whose
            outputs the kernel reads. ``()`` gives a linear map. By default there is no network.
        num_features: The number of outputs of that network. The default is 2.

    Returns:
        A NumPyro model ``model(x, y=None)``, to pass to `fit` with the same data.

    Raises:
        ValueError: If the data are empty or of unequal lengths, or a value cannot be read.

    Examples:
        The prediction finds the peak and the trough of a noisy sine wave:

        >>> import jax
        >>> import numpy as np
        >>> import numpyro_bnn as bnn
        >>> x = np.linspace(0, 6, 30)
        >>> y = 3 * np.sin(x) + 0.2 * np.random.default_rng(0).normal(size=30)
        >>> model = bnn.models.gp_regression(x, y)
        >>> key, method = jax.random.key(0), bnn.methods.map_estimate()
        >>> posterior = bnn.fit(model, key, x, y, method=method, progress_bar=False)
        >>> posterior.predict(key, np.array([1.6, 4.7])).mean.round().tolist()
        [3.0, -3.0]

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.

        Wilson, Hu, Salakhutdinov and Xing, `Deep Kernel Learning
        <https://arxiv.org/abs/1511.02222>`__, 2016.
    """
    check_choice("noise", noise, get_args(Noise))
    layers = deep_layers(hidden, num_features)
    inputs, targets = Encoding.of_inputs(x, for_kernel=True), Table.of_column("y", y)
    x, y = inputs.read(x), targets.read(y)
    check_same_length(x, y)
    x_scaler, y_scaler = InputScaler.of(x, inputs.is_indicator), TargetScaler.of(y)
    x, y = x_scaler.on_host(x), (y - y_scaler.mean) / y_scaler.std
    if noise == "constant":
        inducing = choose_inducing(x, num_inducing, _EXACT_ROWS, _INDUCING)
    else:
        inducing = choose_inducing(x, num_inducing, LATENT_ROWS, _HETEROSCEDASTIC_INDUCING)
    if inducing is None:
        _check_variance_fits(float(y_scaler.std))
    scales = rough_scales(x, y, inducing)
    options: dict[str, Any] = {"kernel": kernel, "num_components": num_components, "layers": layers}
    options["is_series"] = x.shape[1] == 1 and inducing is None and not layers
    h = None
    if noise != "constant":
        few = None if inducing is None else inducing_points(x, min(len(inducing), _NOISE_INDUCING))
        smooth = Scales(math.sqrt(x.shape[1]), 1.0, 0.0)
        # A smoother kernel would leave a sampler a narrow funnel.
        h = Process.of("h", x, y, smooth, few, kernel="matern32", ard=ard)
        h = replace(h, spread=_NOISE_AMPLITUDE_SPREAD)
    return GPRegression(
        inputs=inputs,
        targets=targets,
        x_scaler=x_scaler,
        y_scaler=y_scaler,
        noise=noise,
        f=Process.of("f", x, y, scales, inducing, ard=ard, **options),
        h=h,
        noise_start=np.asarray(scales.noise),
    )


def _check_variance_fits(std: float) -> None:
    """An exact GP's matrices are in the units of y squared, and its gradient has their inverse."""
    limits = jnp.finfo(jnp.result_type(float))
    if not float(limits.tiny) ** (1 / 6) < std < float(limits.max) ** (1 / 4):
        raise ValueError(
            f"y has the standard deviation {std:.3g}, at which an exact GP's variances leave the "
            f"range of {limits.dtype}. Change the units of y, or call numpyro.enable_x64()."
        )
