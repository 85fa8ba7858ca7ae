"""The table of sites that a posterior was fitted on, which a model must have to take it."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model.base import Start
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.rows import ARGUMENTS, Batching, Group
from numpyro_bnn._src.model.sites import Structure
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.storage import values
from numpyro_bnn._src.storage.arguments import places
from numpyro_bnn._src.storage.container import Node, require
from numpyro_bnn._src.storage.values import typed
from numpyro_bnn._src.types import Position

_REMEDY = "Pass the model that was fitted."


def encode(structure: Structure) -> list[dict[str, Node]]:
    """A record of each site. Deterministic ones may come and go, since no density reads them."""
    records = []
    for site in structure.sites:
        record: dict[str, Node] = {"name": site.name, "kind": site.kind}
        if site.kind != "factor":
            record["shape"] = [int(size) for size in site.shape]
        if site.kind in ("latent", "param"):
            record["support"] = site.support
        if site.kind == "latent":
            record["unconstrained_shape"] = [int(size) for size in site.free_shape]
        records += [record] * (site.kind != "deterministic")
    return records


def layout_of(records: Node) -> Layout:
    """The order of the latent sites in the file's vectors."""
    values.names([record["name"] for record in typed(records, list)])
    for record in records:
        values.shape(record.get("shape", []))
    latent = [record for record in records if record["kind"] == "latent"]
    shapes = tuple(values.shape(record["unconstrained_shape"]) for record in latent)
    return Layout(tuple(record["name"] for record in latent), shapes)


def has_discrete_latents(records: Node) -> bool:
    """Whether the fit took discrete sites as latent values, and so summed none out."""
    return any(x["kind"] == "latent" and x["support"] == "discrete" for x in records)


def require_same_sites(records: Node, structure: Structure) -> None:
    """Refuses a model whose sites are not the stored ones, in any order."""
    old, new = ({record["name"]: record for record in x} for x in (records, encode(structure)))
    faults = []
    if missing := [name for name in old if name not in new]:
        faults.append(f"lacks the fitted sites {missing}")
    if extra := [name for name in new if name not in old]:
        faults.append(f"has the sites {extra}, which were not fitted")
    if faults:
        raise ModelError(f"The model {', and '.join(faults)}. {_REMEDY}")
    for name, record in new.items():
        for field, value in record.items():
            if value != (stored := old[name][field]):
                now, then = (tuple(x) if isinstance(x, list) else x for x in (value, stored))
                raise ModelError(
                    f"Site {name!r} has the {field.replace('_', ' ')} {now!r} in the model, but "
                    f"was fitted with {then!r}. {_REMEDY}"
                )


def encode_params(params: Position) -> list[dict[str, Node]]:
    """Each array of the unconstrained ``param`` sites, with its place in its site's pytree."""
    return [
        {"site": name, "place": values.place_of(path), "value": np.asarray(leaf)}
        for name, tree in params.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def blank_params(target: Target) -> Position:
    """The pytrees of the model's ``param`` sites, with shapes for leaves."""
    bare = replace(target, frozen=())
    found = jax.eval_shape(lambda x: x.with_initial_params(jax.random.key(0)).params, bare)
    return {name: found[name] for name in target.structure.names("param")}


def decode_params(records: Node, blank: Position) -> Position:
    """The pytrees of ``blank``, filled with the stored arrays."""
    stored = {(x["site"], *values.place(x["place"])): values.floats(x["value"]) for x in records}

    def fill(path: Any, leaf: Any) -> Any:
        array = stored.pop(place := values.place_of(path), None)
        if array is None or array.shape != leaf.shape:
            then = "none" if array is None else f"one of shape {array.shape}"
            raise ModelError(
                f"The `param` site {place[0]!r} has an array of shape {leaf.shape} at "
                f"{list(place[1:])}, where the fit had {then}. {_REMEDY}"
            )
        return array

    filled = jax.tree.map_with_path(fill, blank)
    for site, *place in stored:
        raise ModelError(f"The `param` site {site!r} lacks the fitted array {place}. {_REMEDY}")
    return {name: filled[name] for name in blank}


def encode_start(start: Start) -> dict[str, Node]:
    """Where `update` starts its search. The ``values`` are those of a few scale sites."""
    optional = {
        "values": [[name, np.asarray(value)] for name, value in start.values.items()],
        "gains": [[name, float(gain)] for name, gain in start.gains.items()],
    }
    return {
        "dispersion": float(start.dispersion),
        "shifts": [[name, float(shift)] for name, shift in start.shifts.items()],
        **{name: pairs for name, pairs in optional.items() if pairs},
    }


def decode_start(node: Node, target: Target) -> Start:
    """The inverse of `encode_start`. Empty ``values`` and ``gains`` are left out."""
    shapes = dict(zip(target.layout.names, target.layout.shapes, strict=True))
    shifts = dict(node["shifts"])
    fixed = {name: values.floats(values.in_memory(x)) for name, x in node.get("values", [])}
    gains = {name: np.float32(values.number(x)) for name, x in node.get("gains", [])}
    is_known = gains.keys() <= shapes.keys() and all(
        x.shape == shapes.get(name) for name, x in fixed.items()
    )
    require(is_known, "its start does not fit its sites")
    return Start(
        {name: np.float32(values.number(shifts[name])) for name in target.start.shifts},
        np.float32(values.number(node["dispersion"])),
        fixed,
        gains,
    )


def encode_batching(target: Target) -> dict[str, Node] | None:
    """How the fit drew its minibatches."""
    if (batching := target.batching) is None:
        return None
    where = places(target.call)
    return {
        "groups": [
            {"plate": name or None, "size": int(size), "batch_size": int(count)}
            for name, size, count in batching.groups
        ],
        "arrays": [where[name] for name in batching.arrays],
        "plates": batching.plates,
        "sites": batching.sites,
        "local": [{"site": n, "plate": g or None, "axis": axis} for n, g, axis in batching.local],
    }


def decode_batching(node: Node, target: Target) -> Batching | None:
    """The inverse of `encode_batching`, for a target's model and arguments."""
    if node is None:
        return None
    call, structure = target.call, target.structure
    name_at: dict[values.Place, str] = {place: name for name, place in places(call).items()}
    groups = [
        Group(x["plate"] or ARGUMENTS, typed(x["size"], int), typed(x["batch_size"], int))
        for x in node["groups"]
    ]
    batching = Batching(
        tuple(groups),
        tuple(name_at[values.place(place)] for place in node["arrays"]),
        values.names(node["plates"]),
        values.names(node["sites"]),
        tuple((x["site"], x["plate"] or ARGUMENTS, typed(x["axis"], int)) for x in node["local"]),
    )
    require(groups and all(0 < count <= size for _, size, count in groups), "a batch is invalid")
    require(
        {*batching.sites, *(x[0] for x in batching.local)} <= set(structure.by_name),
        "a batch is invalid",
    )
    wanted = [(name, size) for name, size, _ in groups if name != ARGUMENTS]
    if len(wanted) < len(groups):
        size = groups[0][1]
        require(
            batching.arrays and set(batching.arrays) <= set(call.of_length(size)),
            "a batch is invalid",
        )
        wanted += [(name, size) for name in batching.plates]
    for name, size in wanted:
        if not any((plate.name, plate.size) == (name, size) for plate in structure.plates):
            raise ModelError(
                f"The model has no plate {name!r} of size {size}, from which the fit drew its "
                f"minibatches. {_REMEDY}"
            )
    return batching
