"""ARCH and GARCH."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from numpyro_bnn._src.models.base import NOISE_FLOOR
from numpyro_bnn._src.models.returns import ReturnsModel
from numpyro_bnn._src.models.tables.scalers import InputScaler, TargetScaler
from numpyro_bnn._src.models.tables.table import Table, check_same_length
from numpyro_bnn._src.nn.pytree import pytree
from numpyro_bnn._src.options import check_count

# A forecast takes this many squarings, so it stays constant beyond 2**24 steps. That is also as
# far as a float32 can count.
_HORIZON_BITS = 24


@pytree("x_scaler", "y_scaler", "times", "returns")
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GARCH(ReturnsModel):
    """The model that `garch` returns.

    A *state* is the latest squared returns and then the latest variances, each newest first.

    Attributes:
        order: The numbers of ARCH and of GARCH terms.
        times: The time of each row of the series, encoded.
        returns: The series, encoded. A prediction reads no other returns.
    """

    order: tuple[int, int]
    times: np.ndarray
    returns: np.ndarray

    def __repr__(self) -> str:
        return f"GARCH(order={self.order}, rows={len(self.times)})"

    def encode(self, x: Any, y: Any = None) -> tuple[Any, ...]:
        x, y = super().encode(x, y)
        if y is not None and not (_may_equal(x[:, 0], self.times) and _may_equal(y, self.returns)):
            raise ValueError(
                "x and y are not the series that this GARCH model was built with, from which it "
                "forecasts. Build a model of this series with models.garch(x, y)."
            )
        return x, y

    def forward(self, x: jax.Array, y: jax.Array | None = None) -> jax.Array:
        (num_arch, num_garch), unit = self.order, jnp.asarray(self.y_scaler.std)
        constant = NOISE_FLOOR**2 + numpyro.sample("constant", dist.LogNormal(-2.0, 2.0))
        weights = numpyro.sample("shares", dist.Dirichlet(np.ones(num_arch + num_garch + 1)))[:-1]
        numpyro.deterministic("omega", unit**2 * constant)
        numpyro.deterministic("alpha", weights[:num_arch])
        if num_garch:
            numpyro.deterministic("beta", weights[num_arch:])

        def step(
            state: jax.Array, value: jax.Array, is_known: jax.Array | bool
        ) -> tuple[jax.Array, jax.Array]:
            """A return that is not known counts with its expected square."""
            variance = constant + jnp.sum(weights * state)
            square = jnp.where(is_known, value**2, variance)
            parts = square[None], state[: num_arch - 1], variance[None], state[num_arch:]
            return jnp.concatenate(parts)[: len(state)], variance

        series = jnp.asarray(self.returns if y is None else y) / unit
        state, variances = jax.lax.scan(
            lambda state, row: step(state, *row),
            jnp.ones_like(weights),
            (jnp.nan_to_num(series), ~jnp.isnan(series)),
        )
        if y is None:
            rows, horizons = self._locate(jnp.asarray(x)[:, 0])
            later = _repeat(lambda state: step(state, jnp.zeros(()), False)[0], state, horizons)
            forecasts = constant + jnp.sum(weights * later, axis=1)
            variances = jnp.where(
                rows < len(series), variances.at[rows].get(mode="clip"), forecasts
            )
        return self._observe(jnp.sqrt(variances), y)

    def _locate(self, at: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each time, the rows of the series before it, and the unknown steps that follow."""
        times = jnp.asarray(self.times)
        gaps = jnp.diff(times)
        horizons = jnp.clip(jnp.round((at - times[-1]) / gaps.mean()) - 1, 0, 2**_HORIZON_BITS - 1)
        return jnp.searchsorted(times, at - gaps.min() / 4), horizons.astype(int)


def _repeat(
    affine: Callable[[jax.Array], jax.Array], state: jax.Array, counts: jax.Array
) -> jax.Array:
    """The state after each number of applications of an affine function, by repeated squaring."""

    def double(bit: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        states, matrix, shift = carry
        moved = jnp.where((counts[:, None] >> bit) & 1, states @ matrix.T + shift, states)
        return moved, matrix @ matrix, matrix @ shift + shift

    first = jnp.tile(state, (len(counts), 1)), jax.jacfwd(affine)(state), affine(0 * state)
    with jax.default_matmul_precision("highest"):
        return jax.lax.fori_loop(0, _HORIZON_BITS, double, first)[0]


def _may_equal(given: jax.Array | np.ndarray, kept: jax.Array | np.ndarray) -> bool:
    if given.shape != kept.shape:
        return False
    if isinstance(given, jax.core.Tracer) or isinstance(kept, jax.core.Tracer):
        return True
    return np.allclose(given, kept, rtol=1e-6, atol=0, equal_nan=True)


def garch(x: ArrayLike, y: ArrayLike, *, order: Sequence[int] = (1, 1)) -> GARCH:
    """Builds a stationary GARCH model of a series whose variance changes over time.

    Each return is normal with mean zero and the variance
    ``v[t] = omega + Σ alpha[i] y[t - i]² + Σ beta[j] v[t - j]``. The prior keeps the sum of
    ``alpha`` and ``beta`` below 1.

    ``posterior.predict(key, x, site="volatility")`` gives the square root of the expected variance
    at each time, given the returns before that time. The model keeps the series for this, so it
    cannot be fitted to any other. For a rolling forecast, build it again.

    Args:
        x: The time of each row, in increasing order. Each row is one step, whatever the spacing.
            After the last row, a step lasts as long as the rows' mean spacing.
        y: The returns, or other numbers of mean zero. NaN marks one that is missing.
        order: How many earlier squared returns, and how many earlier variances, enter each
            variance. The default is ``(1, 1)``, and ``(q, 0)`` gives ARCH(q).

    Returns:
        A NumPyro model ``model(x, y=None)``, to pass to `fit` with the same data.

    Raises:
        ValueError: If the data are of unequal lengths or not numbers, the times do not increase, or
            every return is zero or missing.

    Examples:
        The returns become five times as large halfway through the series:

        >>> import jax
        >>> import numpy as np
        >>> import numpyro_bnn as bnn
        >>> x = np.arange(100.0)
        >>> y = np.where(x < 50, 1, 5) * np.random.default_rng(0).normal(size=100)
        >>> model = bnn.models.garch(x, y)
        >>> key, method = jax.random.key(0), bnn.methods.map_estimate()
        >>> posterior = bnn.fit(model, key, x, y, method=method, progress_bar=False)
        >>> volatility = posterior.predict(key, x, site="volatility").mean
        >>> bool(volatility[50:].mean() > 2 * volatility[:50].mean())
        True

    References:
        Bollerslev, "Generalized Autoregressive Conditional Heteroskedasticity", 1986.
    """
    if np.shape(order) != (2,):
        raise ValueError(f"`order` must be two integers, such as (1, 1); got {order!r}.")
    check_count("order[0]", order[0])
    check_count("order[1]", order[1], 0)
    inputs, targets = Table.of_column("x", x), Table.of_column("y", y, has_gaps=True)
    x, y = inputs.read(x), targets.read(y)
    check_same_length(x, y)
    if len(x) < 2:
        raise ValueError("x has one row, but a series needs at least two.")
    x_scaler = InputScaler.of(x)
    times = x_scaler.shift(x)[:, 0]
    if (stalls := np.diff(times) <= 0).any():
        raise ValueError(
            f"x must increase, but in {times.dtype} row {np.argmax(stalls) + 1} is not later than "
            "the one before. Sort the rows by time, or pass np.arange(len(y))."
        )
    return GARCH(
        inputs=inputs,
        targets=targets,
        x_scaler=x_scaler,
        y_scaler=TargetScaler.around_zero(y),
        order=(int(order[0]), int(order[1])),
        times=times,
        returns=y[:, 0].astype(times.dtype),
    )
