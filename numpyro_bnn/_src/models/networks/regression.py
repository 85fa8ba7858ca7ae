"""A ready-made network for numeric targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_bnn._src.models.base import NOISE_FLOOR, NumberModel
from numpyro_bnn._src.models.networks import families, hierarchical
from numpyro_bnn._src.models.networks.base import (
    NetworkModel,
    check_options,
    network_fields,
    weighted_rows,
)
from numpyro_bnn._src.models.networks.families import Family
from numpyro_bnn._src.models.networks.hierarchical import Head
from numpyro_bnn._src.models.tables.table import Table, check_same_length
from numpyro_bnn._src.nn.arguments import Activation
from numpyro_bnn._src.nn.prior_keys import PriorLike
from numpyro_bnn._src.nn.priors import Gaussian
from numpyro_bnn._src.nn.pytree import pytree

Noise = Literal["constant", "heteroscedastic", "student_t", "heteroscedastic_t", "mixture"]

# Narrower hidden layers are so smooth that input-dependent noise explains sharp features away.
_HIDDEN_SCALE = 2.0
_FEW_ROWS = 500
_MIXTURE_ROWS = 10_000  # With fewer, learning the noise's shape costs the mean its accuracy.
# These are not learned, since a flexible network leaves its training rows no outliers.
_DEGREES_OF_FREEDOM = 8.0
_COMPONENTS = 4
_TIES = 4  # Targets that each come so often on average are taken to be rounded.


@pytree("x_scaler", "y_scaler", "prior", "embedding", "floor")
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regression(NetworkModel, NumberModel):
    """The model that `regression` returns.

    Attributes:
        y_scaler: Of the targets on the scale of the family's link.
        floor: The least noise, in the scaler's standard deviations, if it is not `NOISE_FLOOR`.
    """

    noise: Noise
    family: Family = "normal"
    floor: np.ndarray | None = None

    def __repr__(self) -> str:
        family = "" if self.family == "normal" else f", family={self.family!r}"
        noise = "" if self.family == "poisson" else f", noise={self.noise!r}"
        return (
            f"Regression(features={self.inputs.width}, outputs={self.targets.width}, "
            f"{self._form}{family}{noise})"
        )

    def encode_targets(self, y: Any) -> Any:
        y = super().encode_targets(y)
        if not isinstance(y, jax.core.Tracer):
            families.check_support(self.family, y.reshape(len(y), -1))
        return y

    def forward(self, x: Any, y: Any = None, weights: Any = None) -> Any:
        width, shape = self.targets.width, (len(x), *self._shape)
        mean, std = map(jnp.asarray, self.y_scaler)
        floor, heads = NOISE_FLOOR if self.floor is None else self.floor, [Head(width)]
        if self.family != "poisson" and self.noise not in ("constant", "student_t"):
            heads.append(hierarchical.spreads(width))
        if self.noise == "mixture":
            heads.append(Head(3 * _COMPONENTS * width))
        f = self._network(x, heads, "output" if self._shape and len(heads) == 1 else None)
        loc, spread = mean + std * f[:, :width].reshape(shape), None
        if len(heads) > 1:
            level = f[:, width : 2 * width].reshape(shape)
            spread = std * (floor + jax.nn.softplus(level))
        elif self.family != "poisson":
            noise = self._sample_per_output("noise", dist.LogNormal(-1.5, 1.0), start=0.5)
            spread = numpyro.deterministic("noise_scale", std * (floor + noise))

        if self.noise == "mixture":
            own = f[:, 2 * width :].reshape(len(x), 3, _COMPONENTS, *self._shape)
            locs = loc[:, None] + std * own[:, 0]
            scales = std * (floor + jax.nn.softplus(level[:, None] + own[:, 1]))
            locs, scales, logits = (jnp.moveaxis(x, 1, -1) for x in (locs, scales, own[:, 2]))
            fn = dist.MixtureSameFamily(dist.Categorical(logits=logits), dist.Normal(locs, scales))
        elif self.noise == "student_t":
            # Above two degrees of freedom, so that predictions have a variance.
            shift = dist.transforms.AffineTransform(2.0, 1.0, domain=dist.constraints.positive)
            df_prior = dist.TransformedDistribution(dist.Gamma(2.0, 0.1), shift)
            fn = dist.StudentT(self._sample_per_output("df", df_prior, start=6.0), loc, spread)
        elif self.noise == "heteroscedastic_t":
            fn = dist.StudentT(_DEGREES_OF_FREEDOM, loc, spread)
        else:
            fn = families.distribution(self.family, loc, spread)
        with weighted_rows(len(x), weights):
            if not self._shape:
                return numpyro.sample("y", fn, obs=y)
            return numpyro.sample("y", fn.to_event(1), obs=y, infer={"dims": self._dims})

    def _sample_per_output(self, name: str, fn: dist.Distribution, *, start: float) -> jax.Array:
        shape = self._shape
        hints = {"init": np.full(shape, start), "dims": self._dims}
        return numpyro.sample(name, fn.expand(shape).to_event(len(shape)), infer=hints)


def regression(
    x: Any,
    y: Any,
    *,
    family: Family = "normal",
    hidden: Sequence[int] | None = None,
    activation: Activation = "silu",
    prior: PriorLike = None,
    noise: Noise | None = None,
) -> Regression:
    """Builds a Bayesian network for numbers: real values, counts, amounts or proportions.

    By default the network is hierarchical: it learns which columns matter, how sharply each acts,
    and how much more than a linear model the data supports. With ``hidden``, ``activation`` or
    ``prior`` it is a plain multilayer perceptron, as it is for images and for over 500 columns.

    The observed site ``"y"``, and so every prediction and log-likelihood, is in the units of ``y``.
    The model keeps summaries of the data and not the data. Print it to see how it reads a column.

    Args:
        x: The training inputs, rows first: an array, a list, or a pandas, Polars or Arrow table. A
            column may hold numbers, booleans, categories, text or dates, and may have gaps. Further
            axes are flattened. A column that is constant here is ignored from then on.
        y: Training targets of shape (rows,) or (rows, outputs). One column counts as (rows,).
        family: The distribution of a target: ``"normal"``, the default; ``"poisson"`` or
            ``"negative_binomial"`` for counts; ``"gamma"`` or ``"lognormal"`` for positive amounts;
            or ``"beta"`` for proportions between 0 and 1.
        hidden: The size of each hidden layer of a plain network. ``()`` gives a generalised linear
            model. By default there are two, of 16 units for under 500 rows and else of 32.
        activation: That of a plain network: a function, or a name such as ``"relu"`` or ``"tanh"``.
        prior: The prior of a plain network, as for `nn.mlp`; by default ``priors.Gaussian(2.0)``
            for hidden layers and ``priors.Gaussian(1.0)`` for the last.
        noise: ``"heteroscedastic"`` for a spread that is a further output of the network, or
            ``"constant"`` for one learned spread for each output. The normal family also has
            ``"heteroscedastic_t"`` and ``"student_t"``, which give those heavier tails, and
            ``"mixture"``, four components that follow the inputs. The default is the first, but
            for the hierarchical network's normal family it is ``"heteroscedastic_t"``, or
            ``"mixture"`` from 10,000 rows upwards.

    Returns:
        A NumPyro model ``model(x, y=None, weights=None)``. A row's weight is how many times it
        counts.

    Raises:
        ValueError: If the data are empty or of unequal lengths, a value cannot be read, or a target
            is missing or outside the family's range.

    Examples:
        >>> import jax, numpy as np
        >>> import numpyro_bnn as bnn
        >>> key, x = jax.random.key(0), np.linspace(0, 10, 40)
        >>> y = 100 + 3 * x + np.sin(40 * x)
        >>> model = bnn.models.regression(x, y, hidden=(), noise="constant")
        >>> posterior = bnn.fit(model, key, x, y, method=bnn.methods.laplace(), progress_bar=False)
        >>> round(float(posterior.predict(key, [5.0]).mean[0]))
        115
    """
    if family not in get_args(Family):
        raise ValueError(f"family must be one of {get_args(Family)}; got {family!r}.")
    noises = get_args(Noise)[: None if family == "normal" else 2]
    if noise is not None and noise not in noises:
        raise ValueError(f"noise must be one of {noises} for the {family} family; got {noise!r}.")
    fields = network_fields(x, hidden, activation, prior, _plain_sizes, Gaussian(_HIDDEN_SCALE))
    targets = Table.of("y", y)
    if len(targets.row_shape) > 1:
        raise ValueError(
            f"y has rows of shape {targets.row_shape}. Reshape it to (rows,) or (rows, outputs)."
        )
    y = targets.read(y)
    check_same_length(x, y)
    families.check_support(family, y)
    scaler = families.link_scaler(family, y)
    if "embedding" in fields and family == "normal":
        fields["floor"] = np.maximum(_rounding_errors(y).squeeze() / scaler.std, NOISE_FLOOR)
        noise = noise or ("mixture" if len(y) >= _MIXTURE_ROWS else "heteroscedastic_t")
    noise = noise or "heteroscedastic"
    model = Regression(targets=targets, y_scaler=scaler, family=family, noise=noise, **fields)
    check_options(model)
    return model


def _plain_sizes(rows: int) -> tuple[int, ...]:
    return (16, 16) if rows < _FEW_ROWS else (32, 32)


def _rounding_errors(y: np.ndarray) -> np.ndarray:
    """The standard deviation of each column's error, if it is rounded to a few values.

    With less noise than that, a network would gain without bound by learning some rows by heart.
    """
    steps = [np.diff(np.unique(column)) for column in y.T]
    return np.array([np.median(x) if 0 < _TIES * len(x) < len(y) else 0 for x in steps]) / 12**0.5
