"""A model's arguments as part of a document, and the call that is rebuilt from them."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.call import Arguments, Call, positional_names
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime import sources
from numpyro_bnn._src.storage import values
from numpyro_bnn._src.storage.container import Node, is_storable, require
from numpyro_bnn._src.storage.values import Unstorable, typed
from numpyro_bnn._src.types import Model

_ROWS_HASHED = 1024  # Of data that is not in memory, which would be slow to read in full.


class Slot(NamedTuple):
    """One argument of a call, with the call's names for its leaves."""

    name: str
    is_keyword: bool
    leaves: tuple[str, ...]
    treedef: jax.tree_util.PyTreeDef


def slots(call: Call) -> list[Slot]:
    """The positional arguments, and then the keywords in sorted order."""
    (model, args, kwargs), trees = call.unpack(), call.treedef.children()
    labels, found = [*positional_names(model, len(args)), *sorted(kwargs)], list[Slot]()
    start = trees[0].num_leaves
    for name, tree in zip(labels, trees[1].children() + trees[2].children(), strict=True):
        leaves, start = call.names[start : start + tree.num_leaves], start + tree.num_leaves
        found.append(Slot(name, len(found) >= len(args), leaves, tree))
    return found


def places(call: Call) -> dict[str, tuple[int, int]]:
    """For each leaf of the arguments, its argument's number and its own within that."""
    return {x: (i, j) for i, slot in enumerate(slots(call)) for j, x in enumerate(slot.leaves)}


def is_readable(array: Any) -> bool:
    """Whether this process can read all the rows by itself."""
    leaf = array.leaf if sources.is_rows(array) else array
    return not isinstance(array, sources.Absent) and getattr(leaf, "is_fully_addressable", True)


def read_rows(array: Any, chosen: np.ndarray) -> np.ndarray:
    """Some rows of an array or of `Rows`, on the host."""
    return array.read(chosen) if sources.is_rows(array) else np.asarray(array)[chosen]


def encode_arguments(
    target: Target, data: bool | None, omit: Collection[str]
) -> tuple[list[dict[str, Node]], dict[str, str]]:
    """A node for each argument, and a description of those that the format cannot hold.

    The options are those of `save`.
    """
    call, listed = target.call, slots(target.call)
    _require_known("omit", omit, [slot.name for slot in listed])
    leaves = {name: static.value for name, static in call.fixed} | call.arrays
    kept_out, arrays, records = _kept_out(target, data), call.data, []
    unstorable = {}
    for slot in listed:
        own = {name: leaves[name] for name in slot.leaves}
        record: dict[str, Node] = {"name": slot.name, "keyword": slot.is_keyword}
        if callable(value := slot.treedef.unflatten(list(own.values()))):
            records.append(record | {"needed": "is code", "arrays": [], "tables": []})
            continue
        gaps = set(own) if slot.name in omit else set(own) & kept_out
        record["arrays"] = [
            {"leaf": i, "left_out": name in gaps} | _summary(x)
            for i, (name, x) in enumerate(own.items())
            if name in arrays and is_storable(x.dtype)
        ]
        try:
            record["tables"] = [
                {"leaf": slot.leaves.index(name), "columns": _labels(columns)}
                for name, columns in target.columns
                if name in own
            ]
            if not gaps <= set(arrays) & set(call.arrays):  # The model cannot be traced without it.
                raise Unstorable
            if gaps:
                blanks = {n: sources.Absent(own[n].shape, own[n].dtype, "") for n in gaps}
                value = slot.treedef.unflatten(list((own | blanks).values()))
            _require_readable(slot.name, [x for name, x in own.items() if name not in gaps])
            record["value"] = values.encode(value)
        except Unstorable as error:
            if not gaps and slot.name not in omit:
                unstorable[slot.name] = str(error)
            record = {"tables": []} | record | {"needed": "was left out"}
        records.append(record)
    return records, unstorable


def _require_known(option: str, given: Collection[str], names: list[str]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"`{option}` names {unknown}, but the arguments of the fit are {names}.")


def _require_readable(name: str, leaves: list[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, sources.Borrowed) and leaf.has_changed:
            leaf = leaf.lost(name)
        if isinstance(leaf, sources.Absent):
            raise ValueError(leaf.message)
        if not is_readable(leaf):
            raise ValueError(f"Other processes hold rows of `{name}`. Leave `data` unset.")


def _kept_out(target: Target, data: bool | None) -> set[str]:
    call = target.call
    if data is not False:
        return set() if data else set(call.sources)
    # What the model reads while it is traced, such as the sizes of layers, stays unless it is rows.
    lengths = {s.shape[0] for s in target.structure.sites if s.kind == "observed" and s.shape}
    lengths.add(rows.count_rows(call, target.structure) or -1)
    fixed = {name: static.value for name, static in call.fixed}
    sized = [n for n, x in fixed.items() if isinstance(x, list) or getattr(x, "shape", None)]
    return set(call.data) & set(call.arrays) | {n for n in sized if len(fixed[n]) in lengths}


def _labels(columns: tuple[Any, ...]) -> Any:
    try:
        return values.encode(list(columns))
    except Unstorable as error:
        raise Unstorable(f"a column whose name is {error}") from None


def _summary(array: Any) -> dict[str, Node]:
    count = min(len(array), _ROWS_HASHED) if sources.is_rows(array) else len(array)
    count *= is_readable(array)
    return {"shape": list(array.shape), "rows_hashed": count, "sha256": _digest(array, count)}


def _digest(array: Any, count: int) -> str:
    """That of evenly spaced rows in float32, so that it holds in either precision."""
    digest, step = hashlib.sha256(), sources.rows_in_part(array)
    array = array if sources.is_rows(array) else np.asarray(array)
    for start in range(0, count, step):
        chosen = np.arange(start, min(start + step, count)) * len(array) // count
        with np.errstate(over="ignore"):
            part = read_rows(array, chosen).astype("<f4")
        digest.update(np.where(np.isnan(part), np.float32("nan"), part).tobytes())
    return digest.hexdigest()


def left_out(records: Node, call: Call) -> set[str]:
    """The call's names for the arrays that the records leave out."""
    return {
        slot.leaves[summary["leaf"]]
        for record, slot in zip(records, slots(call), strict=True)
        for summary in record["arrays"]
        if typed(summary["left_out"], bool)
    }


def decode_arguments(
    records: Node, model: Model, given: Mapping[str, Any]
) -> tuple[Arguments, dict[str, tuple[Any, ...]]]:
    """The stored arguments, with the user's in their place; and the columns of any tables."""
    names = [typed(record["name"], str) for record in typed(records, list)]
    count = sum(not typed(record["keyword"], bool) for record in records)
    is_sorted = names[count:] == sorted(set(names[count:]))
    require(is_sorted and all(x["keyword"] for x in records[count:]), "its arguments are mixed up")
    _require_known("arguments", given, names)
    for name, record in zip(names, records, strict=True):
        if name not in given and "value" not in record:
            raise ValueError(
                f"The file lacks the argument `{name}`, which {record['needed']}. Pass that of the "
                f"fit, as in {_remedy([name])}."
            )
    gaps = [x["name"] for x in records if any(array["left_out"] for array in x["arrays"])]
    message = f"This needs training data that the file left out. Give it back with {_remedy(gaps)}."
    found = [
        _encoded(model, name, given[name])
        if name in given
        else _stored(records[i]["value"], message)
        for i, name in enumerate(names)
    ]
    args, kwargs = tuple(found[:count]), dict(zip(names[count:], found[count:], strict=True))
    arguments = Arguments(model, args, kwargs, encoded=True)
    name_at = {place: name for name, place in places(arguments.call((), raw=True)).items()}
    columns = {
        name_at[place]: tuple(values.decode(typed(table["columns"], list)))
        for i, record in enumerate(records)
        for table in record["tables"]
        if (place := (i, table["leaf"])) in name_at
    }
    hash(tuple(columns.values()))
    if arguments.columns:  # The user's tables may have their columns in another order.
        arguments = Arguments(model, args, kwargs, columns, encoded=True)
    for i, name in enumerate(names):
        for summary in records[i]["arrays"] if name in given else ():
            leaf = name_at.get((i, summary["leaf"]), name)
            _require_same(leaf, arguments.data.get(leaf), summary)
    return arguments, arguments.columns | columns


def _remedy(names: list[str]) -> str:
    return f"`load(path, model, arguments={{{', '.join(f'{name!r}: ...' for name in names)}}})`"


def _encoded(model: Model, name: str, value: Any) -> Any:
    if not isinstance(model, EncodedModel) or value is None:
        return value
    return model.encode_argument(name, value)


def _stored(node: Node, message: str) -> Any:
    def explained(leaf: Any) -> Any:
        if isinstance(leaf, sources.Absent):
            return sources.Absent(leaf.shape, leaf.dtype, message)
        is_foreign = getattr(leaf, "dtype", None) == jax.numpy.bfloat16  # Only JAX's is traced.
        return jax.device_put(leaf) if is_foreign else values.widened(leaf)

    return jax.tree.map(explained, values.decode(node), is_leaf=sources.is_rows)


def _require_same(name: str, array: Any, summary: Node) -> None:
    shape, count = values.shape(summary["shape"]), typed(summary["rows_hashed"], int)
    if array is None or array.dtype.kind not in "biufV":
        fault = f"`{name}` is not an array of numbers, as it was in the fit"
    elif array.shape != shape:
        fault = f"`{name}` has the shape {array.shape}, but in the fit it had {shape}"
    elif is_readable(array) and _digest(array, min(count, len(array))) != summary["sha256"]:
        fault = f"`{name}` has other values than in the fit"
    else:
        return
    raise ValueError(
        f"{fault}. Pass `load` the training data, in the same order. New data goes to `predict` "
        "or `update`."
    )
