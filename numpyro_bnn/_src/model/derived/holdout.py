"""Targets on other rows than their own, for fitting on some rows and scoring on the rest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.arguments import frames
from numpyro_bnn._src.model.call import Arguments
from numpyro_bnn._src.model.checks.data import check_data
from numpyro_bnn._src.model.checks.indices import check_indices
from numpyro_bnn._src.model.checks.precision import warn_of_rounding
from numpyro_bnn._src.model.checks.probe import settle_start
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.minibatches import minibatched, try_minibatched
from numpyro_bnn._src.model.sites import Inspection, inspect_arguments, inspect_call
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.sources import Rows, Stored


def on_arguments(target: Target, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Target:
    """The target of the same model and latent sites on other data, which is checked."""
    call = target.call
    arguments = Arguments(
        call.model, args, kwargs, dict(target.columns), enumerates=call.enumerates
    )
    inspection = inspect_arguments(arguments)
    columns = dict(target.columns) | arguments.columns
    other = replace(_on(target, inspection), columns=tuple(columns.items()))
    doubtful = check_data(inspection)
    warn_of_rounding(arguments.data, inspection)
    check_indices(inspection)
    settle_start(try_minibatched(other, 1) if other.call.sources else other, doubtful)
    return other


def split(target: Target, share: float, rng_key: jax.Array) -> tuple[Target, Target]:
    """The target on a random part of its rows, and on the held-out ``share``."""
    size = rows.count_rows(target.call, target.structure) or 0
    count = round(share * size)
    if not 0 < count < size:
        raise ValueError(f"A share of {share} of {size} rows leaves no rows on one side.")
    batching = minibatched(target, 1).batching
    assert batching is not None
    names = batching.arrays or target.call.of_length(size)
    plates = batching.plates if batching.arrays else rows.row_plates(target.structure, size)
    order = np.random.default_rng(np.asarray(jax.random.key_data(rng_key))).permutation(size)

    def part(chosen: np.ndarray) -> Target:
        chosen, arrays = np.sort(chosen), dict(target.call.arrays)
        for name in names:
            array = arrays[name]
            arrays[name] = _subset(array, chosen)
        try:
            inspection = inspect_call(replace(target.call, arrays=arrays))
        except Exception as error:  # The model's own code may raise anything.
            raise ModelError(f"The model fails on {len(chosen)} of its rows: {error}") from error
        if set(rows.row_plates(inspection.structure, size)) & set(plates):
            raise ModelError(f"A plate of the model keeps its size {size} on fewer rows.")
        return _on(target, inspection)

    kept = part(order[count:])
    if target.batching:
        kept = minibatched(kept, target.batching.batch_size)
    return kept, part(order[:count])


def _subset(array: Any, chosen: np.ndarray) -> Any:
    if isinstance(array, Rows):
        return array.subset(chosen) if isinstance(array, Stored) else array[chosen]
    return jax.device_put(np.asarray(array)[chosen])  # Indexing it in JAX would compile.


def _on(target: Target, inspection: Inspection) -> Target:
    other = replace(target, call=inspection.call, structure=inspection.structure, batching=None)
    observed = other.structure.names("observed", "factor")
    if missing := [name for name in target.likelihood if name not in observed]:
        raise ModelError(f"The new data gives site {missing[0]!r} no value. Pass its labels.")
    require_shared_sites(target, other)
    return other


@compiled
def _probe(target: Target, names: tuple[str, ...]) -> dict[str, jax.Array]:
    values = target.constrain(target.layout.unravel(jnp.full(target.layout.size, 0.3)))
    return {name: values[name] for name in names}


def require_shared_sites(target: Target, other: Target) -> None:
    """Refuses two targets whose latent sites differ, in shape or in support."""
    frames.common_columns([target.columns, other.columns])
    if target.layout == other.layout:
        sites = [target.structure.by_name[name] for name in target.layout.names]
        bounded = tuple(site.name for site in sites if site.support in ("positive", "interval"))
        first, second = (_probe(t, bounded) if bounded else {} for t in (target, other))
        for name in bounded:
            if not np.allclose(first[name], second[name], rtol=1e-5):
                raise ModelError(
                    f"The support of site {name!r} changes with the data, so one posterior cannot "
                    "serve both sets. Give it fixed bounds."
                )
        return
    old, new = (dict(zip(t.layout.names, t.layout.shapes, strict=True)) for t in (target, other))
    name = next((n for n in old | new if old.get(n) != new.get(n)), next(iter(old)))
    raise ModelError(
        f"Site {name!r} has shape {old.get(name)} on one set of data and {new.get(name)} on the "
        "other, so one posterior cannot serve both."
    )
