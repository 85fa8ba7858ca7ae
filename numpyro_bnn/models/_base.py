"""What the ready-made models share: standardised inputs to a multilayer perceptron."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from numpyro_bnn import nn
from numpyro_bnn.core.encoding import EncodedModel
from numpyro_bnn.models._scalers import InputScaler
from numpyro_bnn.models._table import Table, check_same_length
from numpyro_bnn.nn._arguments import Activation
from numpyro_bnn.nn._prior_keys import PriorLike


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NetworkModel(EncodedModel):
    """A model whose latent function is the network ``"net"``.

    Instances hash by identity. Their pytree leaves are the scalers and the prior's numbers.
    """

    inputs: Table
    x_scaler: InputScaler
    hidden: tuple[int, ...]
    activation: Activation
    prior: PriorLike

    def encode(self, x: Any, y: Any = None) -> tuple[Any, Any]:
        x, y = super().encode(x, y)
        if y is not None:
            check_same_length(x, y)
        return x, y

    def encode_inputs(self, x: Any) -> Any:
        return self.x_scaler.shift(self.inputs.read(x))

    @property
    def coords(self) -> dict[str, list[Any]]:
        return {"feature": self.inputs.labels}

    def _network(self, x: Any, num_outputs: int, output_dim: str | None) -> jax.Array:
        renamed = {"net.0.in": "feature"}
        if output_dim is not None:
            renamed[f"net.{len(self.hidden)}.out"] = output_dim

        def name_axes(site: dict[str, Any]) -> dict[str, Any]:
            dims = site.get("infer", {}).get("dims")
            return {"dims": tuple(renamed.get(dim, dim) for dim in dims)} if dims else {}

        with handlers.infer_config(config_fn=name_axes):
            return nn.mlp(
                "net",
                self.x_scaler.standardise(x),
                [*self.hidden, num_outputs],
                activation=self.activation,
                prior=self.prior,
            )

    def _check_options(self) -> None:
        """Traces the model, so that a bad activation or prior is refused where it was given."""
        row = jax.ShapeDtypeStruct((1, self.inputs.width), jnp.result_type(float))
        jax.eval_shape(lambda x: handlers.seed(self.forward, 0)(x), row)


def as_pytree(prior: PriorLike) -> PriorLike:
    """Returns ``prior`` with keys that sort, and arrays in the place of Python numbers."""
    if prior is None:
        prior = nn.priors.Gaussian()
    if isinstance(prior, Mapping):
        keyed = {str(key): value for key, value in prior.items()}
        if len(keyed) < len(prior):
            raise ValueError(f"prior has two keys for one layer among {list(prior)}. Remove one.")
        prior = keyed

    def as_leaf(leaf: Any) -> Any:
        return np.asarray(leaf, float) if isinstance(leaf, int | float) else leaf

    return jax.tree.map(as_leaf, prior)
