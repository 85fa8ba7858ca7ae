"""Ready-made models as plain values, which is how a saved posterior holds them.

The tags and the names of fields here are the file's. They stay when a class or attribute changes,
and a model that is rebuilt from them must keep its sites and its density.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, get_args

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.models import gp_regression
from numpyro_bnn._src.models.base import LabelModel, NumberModel
from numpyro_bnn._src.models.garch import GARCH
from numpyro_bnn._src.models.gp_classification import GPClassification
from numpyro_bnn._src.models.networks import regression
from numpyro_bnn._src.models.networks.base import NetworkModel
from numpyro_bnn._src.models.networks.classification import Classification
from numpyro_bnn._src.models.networks.families import Family
from numpyro_bnn._src.models.networks.ordinal import Ordinal
from numpyro_bnn._src.models.networks.survival import Survival
from numpyro_bnn._src.models.process import DRIFT, KernelName, Process
from numpyro_bnn._src.models.tables.columns import CYCLES, Category, Column, Date, Ignored, Number
from numpyro_bnn._src.models.tables.embedding import MOST_WAVES, NUM_KNOTS, Embedding
from numpyro_bnn._src.models.tables.encoding import Encoding
from numpyro_bnn._src.models.tables.labels import Labels
from numpyro_bnn._src.models.tables.scalers import InputScaler, TargetScaler
from numpyro_bnn._src.models.tables.table import Table
from numpyro_bnn._src.models.volatility import Volatility, Warp
from numpyro_bnn._src.nn import priors
from numpyro_bnn._src.nn.arguments import _ACTIVATIONS
from numpyro_bnn._src.nn.prior_keys import PriorLike

Node = dict[str, Any]

#: By tag: the class, and the fields that only it has.
_MODELS: dict[str, tuple[type, tuple[str, ...]]] = {
    "regression": (regression.Regression, ("noise", "family", "floor")),
    "classification": (Classification, ()),
    "ordinal": (Ordinal, ()),
    "survival": (Survival, ()),
    "gp_regression": (gp_regression.GPRegression, ("noise", "f", "h", "noise_start")),
    "gp_classification": (GPClassification, ("f",)),
    "volatility": (Volatility, ("f", "warp", "num_terms")),
    "garch": (GARCH, ("order", "times", "returns")),
}
#: By tag: the class, and its arguments.
_PRIORS: dict[str, tuple[type, tuple[str, ...]]] = {
    "gaussian": (priors.Gaussian, ("scale", "fan_in")),
    "laplace": (priors.Laplace, ("scale", "fan_in")),
    "student_t": (priors.StudentT, ("scale", "fan_in", "df")),
    "hierarchical": (priors.Hierarchical, ("scale", "fan_in", "spread")),
    "ard": (priors.ARD, ("scale", "fan_in", "spread")),
    "binary": (priors.Binary, ("scale", "fan_in")),
    "point_estimate": (priors.PointEstimate, ()),
    "normal_distribution": (dist.Normal, ("loc", "scale")),
    "laplace_distribution": (dist.Laplace, ("loc", "scale")),
    "cauchy_distribution": (dist.Cauchy, ("loc", "scale")),
    "student_t_distribution": (dist.StudentT, ("df", "loc", "scale")),
}
_COLUMNS = {"number": Number, "date": Date, "category": Category, "ignored": Ignored}
#: What a description means by lacking a field.
_ABSENT: Node = {"family": "normal", "floor": None}
_OPTIONS = (
    "type",
    "family",
    "hidden",
    "activation",
    "prior",
    "noise",
    "warp",
    "num_terms",
    "order",
)
# A file may come from anywhere, so the shape of a row is bounded before it is multiplied out.
_MAX_AXES, _MAX_AXIS_LENGTH = 64, 2**48


def describe(model: Any) -> Node | None:
    """Describes a ready-made model in plain values, or returns None for any other model.

    An activation or a prior that is the user's own code is described as None.
    """
    tag = next((tag for tag, (cls, _) in _MODELS.items() if type(model) is cls), None)
    if tag is None:
        return None
    model = jax.device_get(model)
    offset, mean, inverse_std = model.x_scaler
    node: Node = {"type": tag, "inputs": _describe_table(model.inputs)}
    node["inputs"] |= {"offset": offset, "mean": mean, "inverse_std": inverse_std}
    if isinstance(model, NumberModel):
        mean, std = map(np.asarray, model.y_scaler)
        node["targets"] = _describe_table(model.targets) | {"mean": mean, "std": std}
    if isinstance(model, LabelModel):
        node["labels"] = {"values": list(model.labels.values), "dtype": model.labels.dtype}
    if isinstance(model, NetworkModel):
        known = (name for name, fn in _ACTIVATIONS.items() if model.activation in (name, fn))
        node["hidden"], node["activation"] = list(model.hidden), next(known, None)
        if model.embedding is None:
            node["prior"] = _describe_prior(model.prior)
        else:
            node["prior"] = {"type": "hierarchical_network"} | vars(model.embedding)
    for name in _MODELS[tag][1]:
        value = getattr(model, name)
        if name not in _ABSENT or not np.array_equal(value, _ABSENT[name]):
            node[name] = _describe_process(value) if isinstance(value, Process) else value
    return _with_python_scalars(node)


def _with_python_scalars(node: Node) -> Node:
    """Options that came as NumPy scalars, as from a grid of them, become Python's."""
    return jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, node)


def _describe_table(table: Table) -> Node:
    node: Node = {
        "row_shape": table.row_shape,
        "columns": table.columns,
        "has_gaps": table.has_gaps,
    }
    if isinstance(table, Encoding):
        tags: dict[type, str] = {cls: tag for tag, cls in _COLUMNS.items()}
        node["encoding"] = [
            {"column": i, "type": tags[type(kind)]} | vars(kind)
            for i, kind in enumerate(table.kinds)
            if kind != Number()
        ]
    return node


def _describe_process(process: Process) -> Node:
    return {
        "kernel": str(process.kernel),
        "layers": list(process.layers),
        "is_point": process.is_point,
        "spread": float(process.spread),
        "start": {name: np.asarray(x) for name, x in process.start.items()},
        "inducing": process.inducing,
    }


def _describe_prior(prior: PriorLike) -> Node | None:
    if isinstance(prior, Mapping):
        items = [[key, _describe_prior(prior[key])] for key in sorted(prior)]
        return {"type": "by_key", "items": items} if all(x for _, x in items) else None
    for tag, (cls, arguments) in _PRIORS.items():
        if type(prior) is cls:
            values = {name: getattr(prior, name) for name in arguments}
            return {"type": tag} | {
                name: x if name == "fan_in" else np.asarray(x) for name, x in values.items()
            }
    return None


def own_code(node: Node) -> list[str]:
    """The arguments of a described model that only its user can supply."""
    return [name for name in ("activation", "prior") if name in node and node[name] is None]


def differences(node: Node, model: object) -> list[str]:
    """The options in which a model is not the described one. What it took from data is ignored."""
    other = describe(model) or {}
    if _is_hierarchical(other) and _is_hierarchical(node):  # Their sizes come from the data.
        other |= {name: node[name] for name in ("hidden", "prior")}
    elif _is_hierarchical(other) and not own_code(node):  # An older default was a plain network.
        other |= {name: node.get(name) for name in ("hidden", "prior", "noise")}
    found = [name for name in _OPTIONS if not _alike(node.get(name), other.get(name))]
    first, second = node.get("f") or {}, other.get("f") or {}
    pairs = {"kernel": "kernel", "layers": "hidden"}
    found += [option for name, option in pairs.items() if first.get(name) != second.get(name)]
    # Whether a series has a drift is no option, and an older file's has none.
    arrays = [({**x.get("start", {}), DRIFT: None}, x.get("inducing")) for x in (first, second)]
    shapes = [jax.tree.map(np.shape, x) for x in arrays]
    return found or ["ard, num_components or num_inducing"] * (shapes[0] != shapes[1])


def _is_hierarchical(node: Node) -> bool:
    return (node.get("prior") or {}).get("type") == "hierarchical_network"


def _alike(first: object, second: object) -> bool:
    def same(a: object, b: object) -> bool:
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            return a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0)
        return type(a) is type(b) and a == b

    leaves = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(leaves[0]) == len(leaves[1]) and all(map(same, *leaves))


def rebuild(node: Node, given: Any, limit: int, floats: Callable[[Any], np.ndarray]) -> Any:
    """The model of a description, which may come from anywhere.

    Args:
        node: The description.
        given: A model that has no `differences` from it, and supplies its `own_code`.
        limit: No layer or option can be larger than this.
        floats: Checks and converts an array.
    """
    cls, own = _MODELS[node["type"]]
    inputs = _table("x", node["inputs"])
    scaler = [floats(node["inputs"][name]) for name in ("offset", "mean", "inverse_std")]
    _require(all(x.shape == (len(inputs.features),) for x in scaler), "inputs")
    fields: Node = {"inputs": inputs, "x_scaler": InputScaler(*scaler)}
    if issubclass(cls, NumberModel):
        fields["targets"] = targets = _table("time" if cls is Survival else "y", node["targets"])
        scaler = [floats(node["targets"][name]) for name in ("mean", "std")]
        _require(all(x.size == targets.width for x in scaler), "targets")
        fields["y_scaler"] = TargetScaler(*scaler)
    if issubclass(cls, LabelModel):
        fields["labels"] = _labels(node["labels"], is_sorted=cls is not Ordinal)
    if issubclass(cls, NetworkModel):
        name, prior = node["activation"], node["prior"]
        fields["hidden"] = _counts(node["hidden"], limit, "hidden")
        fields["activation"] = given.activation if name is None else _choice(name, _ACTIVATIONS)
        if _is_hierarchical(node):
            fields |= {"prior": None, "embedding": _embedding(prior, len(inputs.features), floats)}
        else:
            fields["prior"] = given.prior if prior is None else _prior(prior, floats)
    noises = regression.Noise if cls is regression.Regression else gp_regression.Noise
    readers: dict[str, Callable[[Any], Any]] = {
        "noise": lambda x: _choice(x, get_args(noises)),
        "family": lambda x: _choice(x, get_args(Family)),
        "floor": lambda x: None if x is None else floats(x),
        "warp": lambda x: _choice(x, get_args(Warp)),
        "num_terms": lambda x: _counts([x], limit, "num_terms")[0],
        "order": lambda x: _counts(x, limit, "order"),
        "f": lambda x: _process("f", x, limit, floats),
        "h": lambda x: None if x is None else _process("h", x, limit, floats),
    }
    node = _ABSENT | node
    return cls(**fields, **{name: readers.get(name, floats)(node[name]) for name in own})


def _require(condition: bool, name: str) -> None:
    if not condition:
        raise ValueError(f"its model has invalid `{name}`")


def _choice(value: Any, choices: Collection[str]) -> Any:
    _require(isinstance(value, str) and value in choices, "options")
    return value


def _counts(values: Sequence[int], limit: int, name: str) -> tuple[int, ...]:
    _require(all(type(x) is int and 0 <= x <= limit for x in [len(values), *values]), name)
    return tuple(values)


def _table(argument: str, node: Node) -> Table:
    columns = None if node["columns"] is None else tuple(map(str, node["columns"]))
    row_shape = _counts(node["row_shape"][:_MAX_AXES], _MAX_AXIS_LENGTH, "row_shape")
    table = Table(argument, row_shape, columns, bool(node["has_gaps"]))
    _require(columns is None or len(columns) == table.width, "columns")
    if "encoding" not in node:
        return table
    _require(table.width <= np.size(node["mean"]), "inputs")
    special = {x["column"]: _column(x) for x in node["encoding"]}
    _require(set(special) <= set(range(table.width)), "encoding")
    kinds = tuple(special.get(i, Number()) for i in range(table.width))
    return Encoding(argument, row_shape, columns, True, kinds)


def _column(node: Node) -> Column:
    cls = _COLUMNS[_choice(node["type"], _COLUMNS)]
    if cls is Number:
        unit = None if node["unit"] is None else float(node["unit"])
        return Number(bool(node["has_gaps"]), unit, bool(node["is_duration"]))
    if cls is Date:
        cycles = tuple(_choice(x, CYCLES) for x in node["cycles"])
        return Date(bool(node["has_gaps"]), bool(node["has_zone"]), cycles)
    if cls is Category:
        levels, rare = (tuple(x and str(x) for x in node[name]) for name in ("levels", "rare"))
        return Category(levels, rare, bool(node["folds_case"]))
    return Ignored()


def _embedding(node: Node, width: int, floats: Callable[[Any], np.ndarray]) -> Embedding:
    counts = _counts(node["counts"], max(width, MOST_WAVES), "counts")
    knots, ranks, means = (floats(node[name]) for name in ("knots", "ranks", "means"))
    shape = (np.count_nonzero(counts), NUM_KNOTS)
    _require(len(counts) == width and knots.shape == ranks.shape == shape, "knots")
    _require(means.shape == (sum(counts),), "means")
    return Embedding(counts, knots, ranks, means)


def _labels(node: Node, is_sorted: bool) -> Labels:
    kinds = ("bool", "str", *(np.dtype(code).name for code in "bhilqBHILQefdg"))
    labels = Labels(tuple(node["values"]), _choice(node["dtype"], kinds))
    distinct = np.unique(labels.classes).tolist()
    _require(distinct == (list if is_sorted else sorted)(labels.values), "labels")
    return labels


def _process(name: str, node: Node, limit: int, floats: Callable[[Any], np.ndarray]) -> Process:
    return Process(
        name=name,
        kernel=_choice(node["kernel"], get_args(KernelName)),
        layers=_counts(node["layers"], limit, "layers"),
        is_point=bool(node["is_point"]),
        spread=float(node["spread"]),
        start={key: floats(x) for key, x in node["start"].items()},
        inducing=None if node["inducing"] is None else floats(node["inducing"]),
    )


def _prior(node: Node, floats: Callable[[Any], np.ndarray]) -> Any:
    if node["type"] == "by_key":
        return {str(key): _prior(x, floats) for key, x in node["items"]}
    cls, arguments = _PRIORS[node["type"]]
    return cls(**{n: node[n] if n == "fan_in" else floats(node[n]) for n in arguments})
