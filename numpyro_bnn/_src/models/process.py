"""One GP of a ready-made model: its kernel, its hyperpriors and any network under it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_bnn._src.gp import kernels
from numpyro_bnn._src.gp.whitened import latent, sparse
from numpyro_bnn._src.models.gp_starts import FEW_COLUMNS, Scales, inducing_points
from numpyro_bnn._src.nn import priors
from numpyro_bnn._src.nn.arguments import counts
from numpyro_bnn._src.nn.networks import mlp
from numpyro_bnn._src.nn.pytree import pytree
from numpyro_bnn._src.options import check_choice, check_count

KernelName = Literal["rbf", "matern12", "matern32", "matern52", "spectral_mixture"]

#: Up to this many rows, a sampler can afford a latent value for each.
LATENT_ROWS = 250

_RADIAL = {
    "rbf": kernels.RBF,
    "matern12": kernels.Matern12,
    "matern32": kernels.Matern32,
    "matern52": kernels.Matern52,
}
# By default, up to this many columns each get a lengthscale. Each is one more value to infer.
_ARD_COLUMNS = 50
# The prior standard deviation of a log lengthscale or a log weight. Two of them are a factor of 20.
_SPREAD = 1.5
#: The amplitude of a series' random walk: a Matérn 1/2 kernel that is longer than the data.
DRIFT = "drift"
_FIRST_DRIFT, _DRIFT_LENGTH = 0.2, 6.0


@pytree("start", "inducing")
@dataclass(frozen=True, eq=False, kw_only=True)
class Process:
    """A GP of mean zero on standardised inputs, whose sites' names begin with ``name``.

    Attributes:
        layers: The sizes of the layers of the network that the kernel reads, if there is one.
        is_point: Whether its hyperparameters are ``param`` sites, which suits a sparse GP.
        spread: The prior standard deviation of its log amplitude.
        start: The starting value of each hyperparameter.
        inducing: The inducing inputs, or None for an exact GP.
    """

    name: str
    kernel: KernelName
    layers: tuple[int, ...]
    is_point: bool
    start: dict[str, np.ndarray]
    inducing: np.ndarray | None
    spread: float = 1.0

    @classmethod
    def of(
        cls,
        name: str,
        x: np.ndarray,
        y: np.ndarray,
        scales: Scales,
        inducing: np.ndarray | None,
        *,
        kernel: KernelName,
        ard: bool | None,
        num_components: int = 1,
        layers: tuple[int, ...] = (),
        is_series: bool = False,
    ) -> "Process":
        """Checks a user's options, and returns the GP for standardised data.

        The spectral mixture of a series is added to a line and a random walk. Alone it would carry
        a trend by one slow wave, which bends back to the mean and is too sure of its course.
        """
        check_choice("kernel", kernel, get_args(KernelName))
        check_choice("ard", ard, (None, False, True))
        check_count("num_components", num_components)
        if kernel == "spectral_mixture" and is_series:
            detrended = y - np.polyval(np.polyfit(x[:, 0], y, 1), x[:, 0]) if np.ptp(x) else y
            start = _spectral_start(x, detrended, num_components, layers)
            start[DRIFT] = np.asarray(_FIRST_DRIFT)
        elif kernel == "spectral_mixture":
            start = _spectral_start(x, y, num_components, layers)
        else:
            width = layers[-1] if layers else x.shape[1]
            is_ard = width > 1 and (width <= _ARD_COLUMNS if ard is None else ard)
            lengthscale = 1.0 if layers else scales.lengthscale
            start = {
                "lengthscale": np.full((width,) if is_ard else (), lengthscale),
                "amplitude": np.asarray(scales.amplitude),
            }
        return cls(
            name=name,
            kernel=kernel,
            layers=layers,
            is_point=inducing is not None,
            start=start,
            inducing=inducing,
        )

    def __repr__(self) -> str:
        size = 0 if self.inducing is None else len(self.inducing)
        deep = f", hidden={self.layers[:-1]}, num_features={self.layers[-1]}" if self.layers else ""
        return f"kernel={self.kernel!r}, num_inducing={size}{deep}"

    @property
    def is_sparse(self) -> bool:
        """Whether it has inducing points."""
        return self.inducing is not None

    def site(
        self,
        name: str,
        prior: dist.Distribution,
        start: np.ndarray | float,
        dims: tuple[str, ...] = (),
    ) -> jax.Array:
        """A hyperparameter with a Normal or a LogNormal prior.

        As a ``param`` site it is penalised by the prior of its unconstrained value.
        """
        shape = jnp.shape(start)
        if not self.is_point:
            fn = prior.expand(shape).to_event(len(shape))
            return numpyro.sample(name, fn, infer={"init": start, "dims": dims})
        value = numpyro.param(name, jnp.asarray(start, float), constraint=prior.support)
        free = jnp.log(value) if isinstance(prior, dist.LogNormal) else value
        numpyro.factor(f"{name}.prior", dist.Normal(prior.loc, prior.scale).log_prob(free).sum())
        return value

    def covariance(self, width: int, amplitude: float | None) -> kernels.Kernel:
        """Declares the hyperparameters' sites, and returns the kernel.

        Args:
            width: The number of input columns.
            amplitude: The prior median of the GP's standard deviation, or None to fix that at 1.
        """
        if self.kernel == "spectral_mixture":
            return self._spectral_mixture(amplitude)
        start = self.start["lengthscale"]
        # Distances grow as the root of the number of columns.
        prior = dist.LogNormal(math.log(self.layers[-1] if self.layers else width) / 2, _SPREAD)
        dims = ("feature",) if jnp.ndim(start) and not self.layers else ()
        lengthscale = self.site(f"{self.name}.lengthscale", prior, start, dims)
        if amplitude is None:
            return _RADIAL[self.kernel](lengthscale)
        prior = dist.LogNormal(math.log(amplitude), self.spread)
        variance = self.site(f"{self.name}.amplitude", prior, self.start["amplitude"]) ** 2
        return _RADIAL[self.kernel](lengthscale, variance)

    def _spectral_mixture(self, amplitude: float | None) -> kernels.Kernel:
        def around(name: str, centre: np.ndarray) -> jax.Array:
            prior = dist.LogNormal(jnp.log(centre), _SPREAD)
            return self.site(f"{self.name}.{name}", prior, centre)

        weights = around("weights", self.start["weights"] * (amplitude or 1.0) ** 2)
        lengths = self.start["lengthscales"]
        # In units of each component's width, so that a step of a search cannot jump off a peak.
        shifts = self.site(f"{self.name}.shifts", dist.Normal(), np.zeros(jnp.shape(lengths)))
        frequencies = self.start["frequencies"] + shifts / (2 * lengths)
        mixture = kernels.SpectralMixture(
            weights if amplitude else weights / weights.sum(),
            numpyro.deterministic(f"{self.name}.frequencies", frequencies),
            around("lengthscales", lengths),
        )
        if DRIFT not in self.start:
            return mixture
        drift = self.site(f"{self.name}.{DRIFT}", dist.LogNormal(-1.0, _SPREAD), self.start[DRIFT])
        line = kernels.Constant(1.0) + kernels.Linear(1.0)
        return mixture + line + kernels.Matern12(_DRIFT_LENGTH, drift**2)

    def features(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """What the kernel reads of the inputs, and of any inducing inputs."""
        inducing = self.inducing
        if self.is_point and x.shape[1] > FEW_COLUMNS:
            inducing = numpyro.param(f"{self.name}.inducing", jnp.asarray(inducing, float))
        if not self.layers:
            return x, inducing
        if inducing is None:
            return mlp("net", x, self.layers, activation="silu"), None
        both, prior = jnp.vstack([x, inducing]), priors.PointEstimate()
        both = mlp("net", both, self.layers, activation="silu", prior=prior)
        return both[: len(x)], both[len(x) :]

    def values(
        self, x: jax.Array, amplitude: float | None, num_outputs: int | None = None
    ) -> jax.Array:
        """The GP at the inputs. ``amplitude`` is as for `covariance`."""
        kernel, (x, inducing) = self.covariance(x.shape[1], amplitude), self.features(x)
        if inducing is None:
            return latent(self.name, kernel, x, num_outputs=num_outputs)
        return sparse(self.name, kernel, x, inducing, num_outputs=num_outputs)


def choose_inducing(
    x: np.ndarray, count: int | None, exact_rows: int, default: int
) -> np.ndarray | None:
    """The inducing inputs that ``num_inducing`` asks for, or None for an exact GP."""
    check_count("num_inducing", count, 0, optional=True)
    if count is None:
        count = default if len(x) > exact_rows else 0
    return inducing_points(x, count) if count else None


def deep_layers(hidden: Sequence[int] | None, num_features: int) -> tuple[int, ...]:
    """The `Process.layers` that a user's options ask for."""
    check_count("num_features", num_features)
    return () if hidden is None else (*counts("hidden", hidden, allow_empty=True), num_features)


def _spectral_start(
    x: np.ndarray, y: np.ndarray, count: int, layers: tuple[int, ...]
) -> dict[str, np.ndarray]:
    if layers:  # An untrained network's features have no spectrum to read.
        directions = np.eye(layers[-1])[np.arange(count) % layers[-1]]
        frequencies = np.linspace(0, 0.5, count, endpoint=False)[:, None] * directions
        kernel = kernels.SpectralMixture(
            0.5 ** np.arange(1, count + 1), frequencies, 1 + directions
        )
    else:
        kernel = kernels.SpectralMixture.from_data(x, y - y.mean(axis=0), count)
    return {
        name: np.asarray(getattr(kernel, name), float)
        for name in ("weights", "frequencies", "lengthscales")
    }
