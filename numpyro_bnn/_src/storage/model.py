"""What a document says of the model: all of a ready-made one, and any rescaling of its priors."""

import sys

from numpyro_bnn._src.model import handlers
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.derived.rescaled import factors, original, rescaled
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.state.mode import name_and_digest
from numpyro_bnn._src.models import description
from numpyro_bnn._src.storage import values
from numpyro_bnn._src.storage.container import Malformed, Node
from numpyro_bnn._src.types import Model


def encode_model(model: Model) -> dict[str, Node]:
    """The model's node."""
    by_factor: dict[float, tuple[str, ...]] = {}
    for site, factor in factors(model).items():
        by_factor[factor] = (*by_factor.get(factor, ()), site)
    model = original(model)
    name = getattr(model, "__name__", None)
    return {
        "name": name if isinstance(name, str) else type(model).__name__,
        "ready_made": description.describe(model),
        "prior_scalings": [{"factor": x, "sites": sites} for x, sites in by_factor.items()],
    }


def least_version(node: Node) -> int:
    """The first version of the format whose readers all understand this model's node."""
    return 2 if "encoding" in (node["ready_made"] or {"inputs": ()})["inputs"] else 1


def decode_model(node: Node, given: Model | None, limit: int) -> Model:
    """The model to load into.

    Args:
        node: The model's node.
        given: The user's model, if any.
        limit: How many fitted numbers there are, which bounds a ready-made model's sizes.
    """
    if isinstance(given, handlers.temper):  # As in `fit`. The file has the temperature.
        given = given.fn
    given = None if given is None else original(given)  # And it has the scale of the priors.
    if node["ready_made"] is not None:
        given = _ready_made(node["ready_made"], given, limit)
    elif given is None:
        raise ValueError(
            f"The file holds no code, so pass the model that was fitted, {node['name']!r}, as in "
            "`load(path, model)`."
        )
    for scaling in node["prior_scalings"]:
        factor = values.number(scaling["factor"])
        given = rescaled(given, dict.fromkeys(values.names(scaling["sites"]), factor))
    return given


def _ready_made(node: Node, given: Model | None, limit: int) -> Model:
    maker, own = f"`models.{node['type']}`", description.own_code(node)
    if given is None and own:
        raise ValueError(
            f"The file holds no code, and so not the `{own[0]}` of its model. Pass as `model` one "
            f"from {maker} with the same options; the data that it is built from does not matter."
        )
    if given is not None and (changed := description.differences(node, given)):
        fault = f"is not from {maker}" if "type" in changed else f"has another {changed[0]}"
        remedy = "Pass one with the options of the fit." if own else "Leave out `model`."
        raise ValueError(f"`model` {fault}, unlike the model that was fitted. {remedy}")
    limit = limit if given is None else sys.maxsize  # The sizes are then the user's own.
    try:
        return description.rebuild(node, given, limit, lambda x: values.floats(values.in_memory(x)))
    except ValueError as error:
        raise Malformed(str(error)) from error


def encode_frozen(call: Call) -> list[list[str]]:
    """The name and the hash of each frozen array."""
    return [list(name_and_digest(key)) for key in sorted(call.frozen)]


def require_same_frozen(node: Node, call: Call) -> None:
    """Refuses a model whose frozen arrays are not those of the fit."""
    old, new = ({tuple(pair) for pair in pairs} for pairs in (node, encode_frozen(call)))
    if changed := sorted({name for name, _ in old ^ new}):
        more = f" and {len(changed) - 3} more" * (len(changed) > 3)
        raise ModelError(
            f"The frozen weights {changed[:3]}{more} are not those of the fit. The file holds only "
            "their hashes, so load the same pretrained weights, in the same type. If you mean the "
            "change, pass `check_density=False`."
        )
