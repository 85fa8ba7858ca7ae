"""A ready-made network for ordered classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_bnn._src.models.base import LabelModel
from numpyro_bnn._src.models.networks import hierarchical
from numpyro_bnn._src.models.networks.base import (
    NetworkModel,
    check_options,
    network_fields,
    weighted_rows,
)
from numpyro_bnn._src.models.tables.labels import Labels
from numpyro_bnn._src.models.tables.table import check_same_length
from numpyro_bnn._src.nn.arguments import Activation
from numpyro_bnn._src.nn.prior_keys import PriorLike
from numpyro_bnn._src.nn.pytree import pytree


@pytree("x_scaler", "prior", "embedding")
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ordinal(NetworkModel, LabelModel):
    """The model that `ordinal` returns."""

    is_ordered = True

    def __repr__(self) -> str:
        order = " < ".join(map(str, self.labels.values))
        return f"Ordinal(features={self.inputs.width}, classes={order}, {self._form})"

    def forward(self, x: Any, y: Any = None, weights: Any = None) -> Any:
        count = len(self.labels.values) - 2
        varies = bool(self.embedding and count)
        f = self._network(x, [hierarchical.logits(1), hierarchical.spreads(count)][: 1 + varies])
        gaps = jnp.zeros((len(x), 0))
        if count:
            prior = dist.LogNormal(np.log(4 / (count + 2)), 1.0).expand([count]).to_event(1)
            gaps = numpyro.sample("gaps", prior) * jnp.ones((len(x), 1))
            gaps *= jax.nn.softplus(f[:, 1:]) / np.log(2) if varies else 1
        cuts = jnp.pad(jnp.cumsum(gaps, axis=1), ((0, 0), (1, 0)))
        cuts = cuts - cuts.mean(axis=1, keepdims=True) - f[:, :1]
        # A difference of two sigmoids as a product, whose logarithm holds far out in the tails.
        logits = (
            jnp.pad(jax.nn.log_sigmoid(cuts), ((0, 0), (0, 1)))
            + jnp.pad(jax.nn.log_sigmoid(-cuts), ((0, 0), (1, 0)))
            + jnp.pad(jnp.log(1e-30 - jnp.expm1(-gaps)), ((0, 0), (1, 1)))
        )
        with weighted_rows(len(x), weights):
            return numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def ordinal(
    x: Any,
    y: Any,
    *,
    order: Sequence[Any] | None = None,
    hidden: Sequence[int] | None = None,
    activation: Activation = "silu",
    prior: PriorLike = None,
) -> Ordinal:
    """Builds a Bayesian network for ordered classes, such as grades or answers to a survey.

    The log odds of exceeding each class are the network's output less a cutpoint. The site
    ``"gaps"`` holds the distances between the cutpoints. The default network lets those vary with
    the inputs too, as far as the data asks; a plain one has proportional odds.

    Args:
        x: The training inputs, as for `regression`.
        y: One label for each row. Numbers, an ordered pandas Categorical and a Polars Enum have an
            order of their own.
        order: All the classes, from the lowest to the highest. Other text needs it. It may hold
            classes that no training row has.
        hidden: The size of each hidden layer of a plain network, as for `classification`. ``()``
            gives ordered logistic regression.
        activation: The activation of a plain network, as for `classification`.
        prior: The prior of a plain network, as for `classification`.

    Returns:
        A NumPyro model ``model(x, y=None, weights=None)``, whose ``classes`` are in their order.

    Raises:
        ValueError: If the labels have no known order, or one is missing or not in ``order``.

    Examples:
        >>> import numpy as np
        >>> import numpyro_bnn as bnn
        >>> x, y = np.arange(6.0), ["low", "low", "fair", "fair", "high", "high"]
        >>> bnn.models.ordinal(x, y, order=["low", "fair", "high"]).classes.tolist()
        ['low', 'fair', 'high']

    References:
        McCullagh (1980), "Regression Models for Ordinal Data".
    """
    fields = network_fields(x, hidden, activation, prior, lambda _: (32, 32))
    model = Ordinal(labels=Labels.in_order(y, order), **fields)
    check_same_length(x, y)
    check_options(model)
    return model
