"""A ready-made network for class labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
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
class Classification(NetworkModel, LabelModel):
    """The model that `classification` returns."""

    def __repr__(self) -> str:
        return (
            f"Classification(features={self.inputs.width}, classes={len(self.labels.values)}, "
            f"{self._form})"
        )

    @property
    def learns_temperature(self) -> bool:
        # On clean labels even the exact posterior of a network is underconfident.
        return self.learns_prior and bool(self.hidden)

    def forward(self, x: Any, y: Any = None, weights: Any = None) -> Any:
        count = len(self.labels.values)
        if self.embedding is not None and count == 2:
            logits = jnp.pad(self._network(x, [hierarchical.logits(1)]), ((0, 0), (1, 0)))
        else:
            logits = self._network(x, [hierarchical.logits(count)], "class")
        with weighted_rows(len(x), weights):
            return numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def classification(
    x: Any,
    y: Any,
    *,
    hidden: Sequence[int] | None = None,
    activation: Activation = "silu",
    prior: PriorLike = None,
) -> Classification:
    """Builds a Bayesian network for class labels.

    With no options it is the hierarchical network of `regression`. Any option gives a plain
    multilayer perceptron, as do images and rows of over 500 columns. If that has hidden layers and
    the default prior, a `fit` that is given no method and no temperature learns the posterior's
    temperature from 200 rows upwards. ``temperature=1.0`` keeps T at 1.

    The model takes your labels, and its observed site ``"y"`` holds their indices in
    ``model.classes``, the sorted labels seen here.

    Args:
        x: The training inputs, as for `regression`.
        y: One label for each row: strings, booleans or whole numbers.
        hidden: The size of each hidden layer of a plain network, by default ``(64, 64)``. ``()``
            gives multinomial logistic regression.
        activation: That of a plain network: a function, or a name such as ``"relu"`` or ``"tanh"``.
        prior: The prior of a plain network, as for `nn.mlp`. By default it is normal, and `fit`
            learns a factor on its scale for each array, as it does for ``priors.ARD``.

    Returns:
        A NumPyro model ``model(x, y=None, weights=None)``.

    Raises:
        ValueError: If the data are empty or of unequal lengths, a value cannot be read, a label is
            missing or fractional, or there is only one class.

    Examples:
        >>> import jax, numpy as np
        >>> import numpyro_bnn as bnn
        >>> key, x = jax.random.key(0), np.linspace(0, 10, 40)
        >>> y = np.where(x < 5, "low", "high")
        >>> model = bnn.models.classification(x, y, hidden=(), prior=bnn.nn.priors.Gaussian(3.0))
        >>> posterior = bnn.fit(model, key, x, y, method=bnn.methods.laplace(), progress_bar=False)
        >>> posterior.predict(key, [1.0, 9.0]).labels.tolist()
        ['low', 'high']
    """
    fields = network_fields(x, hidden, activation, prior, lambda _: (64, 64))
    model = Classification(labels=Labels.of(y), **fields)
    check_same_length(x, y)
    check_options(model)
    return model
