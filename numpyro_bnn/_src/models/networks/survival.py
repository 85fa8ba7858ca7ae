"""A ready-made network for times to an event, some of which are censored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.model.arguments.events import read_events
from numpyro_bnn._src.model.families.censored import right_censored
from numpyro_bnn._src.models.base import NOISE_FLOOR, NumberModel
from numpyro_bnn._src.models.networks import hierarchical
from numpyro_bnn._src.models.networks.base import (
    NetworkModel,
    check_options,
    network_fields,
    weighted_rows,
)
from numpyro_bnn._src.models.networks.families import check_support, link_scaler
from numpyro_bnn._src.models.networks.hierarchical import Head
from numpyro_bnn._src.models.tables.table import Table, check_same_length
from numpyro_bnn._src.nn.arguments import Activation
from numpyro_bnn._src.nn.prior_keys import PriorLike
from numpyro_bnn._src.nn.priors import Gaussian
from numpyro_bnn._src.nn.pytree import pytree


@pytree("x_scaler", "y_scaler", "prior", "embedding")
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Survival(NetworkModel, NumberModel):
    """The model that `survival` returns."""

    is_censored = True

    def __repr__(self) -> str:
        return f"Survival(features={self.inputs.width}, {self._form})"

    def __call__(  # type: ignore[override]
        self, x: Any, time: Any = None, event: Any = None, weights: Any = None
    ) -> Any:
        return self.run(x, time, event, weights)

    def encode(  # type: ignore[override]
        self, x: Any, time: Any = None, event: Any = None, weights: Any = None
    ) -> tuple[Any, ...]:
        if time is not None and event is None:
            raise ValueError(
                "A survival model needs `event` beside `time`, as in `fit(model, key, x, time, "
                "event)`. It is true where the event was seen, and false where a time is censored."
            )
        if event is not None:
            frames.warn_of_indexes({"x": x, "event": event})
            check_same_length(x, event := read_events(event), "event")
        inputs, time, *rest = super().encode(x, time, weights)
        return inputs, time, event, *rest

    def encode_argument(self, name: str, value: Any) -> Any:
        return read_events(value) if name == "event" else super().encode_argument(name, value)

    def encode_targets(self, y: Any) -> Any:
        time = super().encode_targets(y)
        if not isinstance(time, jax.core.Tracer):
            check_support("lognormal", time[:, None], "time")
        return time

    def without_targets(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        given = dict(zip(("x", "time", "event"), args, strict=False)) | kwargs
        return given.get("x"), None, given.get("event")

    def forward(  # type: ignore[override]
        self, x: Any, time: Any = None, event: Any = None, weights: Any = None
    ) -> Any:
        mean, std = map(jnp.asarray, self.y_scaler)
        if self.embedding is None:
            f = self._network(x, [Head(1)])
            spread = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))
        else:
            f = self._network(x, [Head(1), hierarchical.spreads(1)])
            spread = jax.nn.softplus(f[:, 1] + 1)
        times = dist.LogNormal(mean + std * f[:, 0], std * (NOISE_FLOOR + spread))
        censored = jnp.zeros(len(x), bool) if event is None else ~jnp.asarray(event)
        with weighted_rows(len(x), weights):
            return numpyro.sample("y", right_censored(times, censored), obs=time)


def survival(
    x: Any,
    time: Any,
    event: Any,
    *,
    hidden: Sequence[int] | None = None,
    activation: Activation = "silu",
    prior: PriorLike = None,
) -> Survival:
    """Builds a Bayesian network for the time to an event, where some times are censored.

    The logarithm of the time is normal, with a mean that the network gives. The default network
    gives its spread too, so that survival curves may cross. `Prediction.survival` computes them.

    Args:
        x: The training inputs, as for `regression`.
        time: For each row, the positive time of the event, or of the end of its observation.
        event: For each row, true or 1 if the event was seen, and false or 0 if it is censored.
        hidden: The size of each hidden layer of a plain network, as for `regression`. ``()`` gives
            a lognormal accelerated failure time model.
        activation: The activation of a plain network, as for `regression`.
        prior: The prior of a plain network, as for `regression`.

    Returns:
        A NumPyro model ``model(x, time=None, event=None, weights=None)``, whose site ``"y"`` is the
        time. Fit it with ``fit(model, key, x, time, event)``.

    Raises:
        ValueError: If a time is not positive, or an event is neither true nor false, or none is
            true.

    Examples:
        >>> import numpyro_bnn as bnn
        >>> bnn.models.survival([50, 61, 72], [9.0, 4.5, 2.0], [0, 1, 1], hidden=())
        Survival(features=1, hidden=(), activation='silu')
    """
    fields = network_fields(x, hidden, activation, prior, lambda _: (32, 32), Gaussian())
    targets = Table.of_column("time", time)
    times, events = targets.read(time), read_events(event)
    check_same_length(x, times, "time")
    check_same_length(x, events, "event")
    check_support("lognormal", times, "time")
    if not np.any(events):
        raise ValueError("No `event` is true, so every time is censored. Give some that are not.")
    model = Survival(targets=targets, y_scaler=link_scaler("lognormal", times), **fields)
    check_options(model)
    return model
