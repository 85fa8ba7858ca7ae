"""What the ready-made networks share: their inputs, their row weights and their two forms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.model.state.settings import exclusively
from numpyro_bnn._src.models.base import TableModel
from numpyro_bnn._src.models.networks.hierarchical import Head, default_width, hierarchical_mlp
from numpyro_bnn._src.models.tables.embedding import Embedding
from numpyro_bnn._src.models.tables.encoding import Encoding
from numpyro_bnn._src.models.tables.scalers import InputScaler, common_range
from numpyro_bnn._src.models.tables.table import Table, check_same_length, count_rows
from numpyro_bnn._src.nn.arguments import Activation, counts
from numpyro_bnn._src.nn.networks import mlp
from numpyro_bnn._src.nn.prior_keys import PriorLike
from numpyro_bnn._src.nn.priors import ARD, Gaussian
from numpyro_bnn._src.runtime.sources import Stored, View, is_large_file

_DEPTH = 3
_MOST_COLUMNS = 500  # Wider rows are taken for pixels or embeddings, and get a plain network.
# Flattened images have many columns of one range, with more values than indicators or ratings have.
_LEAST_PIXELS, _LEAST_SHADES, _MOST_SHADES = 48, 16, 256
_SAMPLED_ROWS = 20_000  # Of a large file, for its quantiles.
_TAIL = 0.01  # Values far beyond these quantiles do not set a column's scale.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NetworkModel(TableModel):
    """A model whose latent function is the network ``"net"``.

    Attributes:
        embedding: The features of the hierarchical network, or None for a plain one.
        prior: That of a plain network.
    """

    hidden: tuple[int, ...]
    activation: Activation
    prior: PriorLike
    embedding: Embedding | None = None
    learns_prior: bool = False

    def __call__(self, x: Any, y: Any = None, weights: Any = None) -> Any:
        return self.run(x, y, weights)

    def encode(self, x: Any, y: Any = None, weights: Any = None) -> tuple[Any, ...]:
        return (*super().encode(x, y), *self._encoded_weights(x, weights))

    def _encoded_weights(self, x: Any, weights: Any) -> tuple[Any, ...]:
        if weights is None:
            return ()
        frames.warn_of_indexes({"x": x, "weights": weights})
        weights = read_weights(weights)
        check_same_length(x, weights, "weights")
        return (weights,)

    def encode_argument(self, name: str, value: Any) -> Any:
        return read_weights(value) if name == "weights" else super().encode_argument(name, value)

    def encode_inputs(self, x: Any) -> Any:
        if not is_large_file(x):
            return self._encoded(self.inputs.read(x))
        return Stored.of(View(len(x), lambda rows: self._encoded(self.inputs.read_rows(x, rows))))

    def _encoded(self, features: Any) -> Any:
        if self.embedding is None:
            return self.x_scaler.shift(features)
        return self.embedding(self.x_scaler.with_gaps(features))

    @property
    def has_latent_scales(self) -> bool:
        return self.embedding is not None

    @property
    def coords(self) -> dict[str, list[Any]]:
        if self.embedding is None:
            return super().coords
        names, each = [str(name) for name in self.inputs.features], self.embedding.counts
        waves = [f"{x} (wave {k + 1})" for x, n in zip(names, each, strict=True) for k in range(n)]
        own: dict[str, list[Any]] = {"feature": names + waves, "path": ["skip", "network"]}
        return super().coords | own | {"column": self.inputs.labels}

    @property
    def _form(self) -> str:
        """The network's part of a repr."""
        own = "hierarchical" if self.embedding else f"activation={self.activation!r}"
        return f"hidden={self.hidden}, {own}"

    def _network(self, x: Any, heads: Sequence[Head], output_dim: str | None = None) -> jax.Array:
        if self.embedding is not None:
            columns = self.inputs.sources[self.embedding.sources]
            plain = len(self.embedding.counts)
            return hierarchical_mlp(jnp.asarray(x), columns, plain, self.hidden, heads)
        renamed = {"net.0.in": "feature"}
        if output_dim is not None:
            renamed[f"net.{len(self.hidden)}.out"] = output_dim

        def name_axes(site: dict[str, Any]) -> dict[str, Any]:
            dims = site.get("infer", {}).get("dims")
            return {"dims": tuple(renamed.get(dim, dim) for dim in dims)} if dims else {}

        with handlers.infer_config(config_fn=name_axes):
            return mlp(
                "net",
                self.x_scaler.standardise(x),
                [*self.hidden, sum(head.size for head in heads)],
                activation=self.activation,
                prior=self.prior,
            )


def check_options(model: NetworkModel) -> None:
    """Traces a plain network, so that a bad activation or prior is refused where it was given."""
    if model.embedding is None:
        row = jax.ShapeDtypeStruct((1, len(model.inputs.features)), jnp.result_type(float))
        with exclusively():
            jax.eval_shape(lambda x: handlers.seed(model.forward, 0)(x), row)


@contextmanager
def weighted_rows(count: int, weights: Any) -> Iterator[None]:
    """The plate of the rows, each of whose log likelihood is multiplied by its weight."""
    with numpyro.plate("data", count):
        if weights is None:
            yield
        else:
            # NumPyro refuses a scale of zero.
            with handlers.scale(scale=jnp.maximum(weights, jnp.finfo(jnp.float32).tiny)):
                yield


def read_weights(weights: Any) -> Any:
    """Checked row weights as a vector."""
    values = Table("weights", (1,), None).read(weights)[:, 0]
    if not isinstance(values, jax.core.Tracer):
        if (values < 0).any():
            row = int(np.argmax(values < 0))
            raise ValueError(f"weights has {values[row]} in row {row}. Give weights of 0 or more.")
        if not values.any():
            raise ValueError("Every one of the weights is zero. Give some row a positive weight.")
    return values.astype(jnp.result_type(float))


def network_fields(
    x: Any,
    hidden: Sequence[int] | None,
    activation: Activation,
    prior: PriorLike,
    plain_hidden: Callable[[int], tuple[int, ...]],
    hidden_prior: PriorLike = None,
) -> dict[str, Any]:
    """The fields of a `NetworkModel`: a hierarchical one for a table, unless it has options.

    Args:
        x: The training inputs.
        hidden: The user's sizes, if any.
        activation: The user's activation.
        prior: The user's prior, if any.
        plain_hidden: Gives the default sizes of a plain network from the number of rows.
        hidden_prior: The default prior of a plain network's hidden layers.
    """
    inputs = Encoding.of_inputs(x)
    has_options = hidden is not None or prior is not None or activation != "silu"
    if not has_options and not _is_like_images(inputs, x):
        scaler, embedding = _robust_features(inputs, x)
        hidden = (default_width(count_rows(x)),) * _DEPTH
        own = {"x_scaler": scaler, "embedding": embedding, "hidden": hidden, "prior": None}
        return own | {"inputs": inputs, "activation": activation}
    hidden = plain_hidden(count_rows(x)) if hidden is None else hidden
    hidden = counts("hidden", hidden, allow_empty=True)
    if prior is None and hidden_prior is not None:
        prior = {"*": hidden_prior, len(hidden): Gaussian()}
    return {
        "inputs": inputs,
        "x_scaler": InputScaler.of_parts(inputs.parts(x), inputs.is_indicator, for_network=True),
        "hidden": hidden,
        "activation": activation,
        "prior": _as_pytree(prior),
        "learns_prior": prior is None or _has_ard(prior),
    }


def _some_features(inputs: Encoding, x: Any) -> np.ndarray:
    if not is_large_file(x):
        return inputs.read(x)
    return inputs.read_rows(x, np.unique(np.linspace(0, len(x) - 1, _SAMPLED_ROWS).astype(int)))


def _is_like_images(inputs: Encoding, x: Any) -> bool:
    """Whether the columns are of one kind, as pixels are, and so need no scales of their own."""
    if len(inputs.row_shape) > 1 or inputs.width > _MOST_COLUMNS:
        return True
    if inputs.width < _LEAST_PIXELS or inputs.is_indicator.any():
        return False
    features = _some_features(inputs, x)
    low, high = features.min(axis=0), features.max(axis=0)
    if (ends := common_range(low, high)) is None:
        return False
    shades = np.unique(features[:_SAMPLED_ROWS, (low == ends[0]) & (high == ends[1])])
    return _LEAST_SHADES <= len(shades) <= _MOST_SHADES


def _robust_features(inputs: Encoding, x: Any) -> tuple[InputScaler, Embedding]:
    features = _some_features(inputs, x)
    known = np.where(np.isnan(features).all(axis=0), 0, features)
    low, high = np.nanquantile(known, [_TAIL, 1 - _TAIL], axis=0, method="nearest")
    margin = np.where(high > low, high - low, np.inf)
    bounded = np.clip(features, low - margin, high + margin)
    scaler = InputScaler.of_parts([bounded], inputs.is_indicator, for_network=True)
    return scaler, Embedding.of(scaler.with_gaps(features), inputs.is_indicator)


def _has_ard(prior: PriorLike) -> bool:
    """Whether a layer has a scale for each input. Those need a common factor to drop many."""
    priors = prior.values() if isinstance(prior, Mapping) else [prior]
    return any(isinstance(x, ARD) for x in priors)


def _as_pytree(prior: PriorLike) -> PriorLike:
    """Returns ``prior`` with keys that sort, and arrays in the place of Python numbers."""
    if prior is None:
        prior = Gaussian()
    if isinstance(prior, Mapping):
        keyed = {str(key): value for key, value in prior.items()}
        if len(keyed) < len(prior):
            raise ValueError(f"prior has two keys for one layer among {list(prior)}. Remove one.")
        prior = keyed

    def as_leaf(leaf: Any) -> Any:
        return np.asarray(leaf, float) if isinstance(leaf, int | float) else leaf

    return jax.tree.map(as_leaf, prior)
