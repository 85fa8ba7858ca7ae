"""Which latent sites a prediction keeps, extends or draws afresh, and what it must refuse."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.checks.indices import clamped
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families.continuation import corner
from numpyro_bnn._src.model.sites import Inspection, Site, Structure, fresh_draw
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tempering import as_names
from numpyro_bnn._src.model.tracing import run
from numpyro_bnn._src.posterior.evaluation.forward import Forward, with_shared_classes
from numpyro_bnn._src.posterior.evaluation.growth import by_row
from numpyro_bnn._src.types import Message

Names = str | Iterable[str]
_REPARAMETERIZED = ("_decentered", "_base")  # How NumPyro's `reparam` names the latent site.


def random_sites(structure: Structure) -> list[Site]:
    """The latent and the enumerated sites, but for those of GPs, which predict by themselves."""
    return [s for s in structure.sites if (s.kind == "latent" or s.is_enumerated) and not s.process]


def named_sites(option: str, names: Names, structure: Structure) -> tuple[str, ...]:
    """The sites that an option names: by their own names, or by those of their plates."""
    sites, found = random_sites(structure), list[str]()
    for name in as_names(names) or ():
        own = [s.name for s in sites if name in _spellings(s.name)]
        if not (own := own or [s.name for s in sites if name in (*s.plates, *s.dims)]):
            plates = list(dict.fromkeys(plate for site in sites for plate in site.plates))
            raise ValueError(
                f"`{option}` names {name!r}, which is neither a latent site nor a plate around "
                f"one. The sites are {[site.name for site in sites]}, and the plates {plates}."
            )
        found += own
    return tuple(dict.fromkeys(found))


def with_room_for_indices(
    inspect: Callable[[Mapping[str, int]], Inspection],
    sizes: Mapping[str, int],
    names: Names,
    fitted: Structure,
) -> tuple[Inspection, dict[str, int]]:
    """Inspects a call in which the plates of the named sites hold every group that the data has.

    A model may write the number of its groups as a constant, or count those that it is given.
    """
    sizes, inspection, named = dict(sizes), inspect(sizes), set(as_names(names) or ())
    sites = [s for s in random_sites(fitted) if named & {*s.plates, *_spellings(s.name)}]
    for plate in fitted.plates:
        if plate.name in sizes or not any(plate.name in site.plates for site in sites):
            continue
        size = next((x.size for x in inspection.structure.plates if x.name == plate.name), 0)
        while beyond := [x for x in clamped(inspection) if x.length == size <= x.value]:
            data = inspection.call.data
            indices = [np.max(data[name]) for x in beyond for name in x.sources if name in data]
            size = sizes[plate.name] = int(max(plate.size - 1, beyond[0].value, *indices)) + 1
            inspection = inspect(sizes)
    return inspection, sizes


def _spellings(name: str) -> list[str]:
    """A latent site's name, and that of the site which `reparam` has replaced by it."""
    return [name, *(name.removesuffix(suffix) for suffix in _REPARAMETERIZED)]


def covering(
    forward: Forward,
    target: Target,
    structure: Structure,
    extend: tuple[str, ...],
    resample: tuple[str, ...],
    labels: tuple[str, ...],
) -> Forward:
    """The forward map that gives each latent site of ``structure`` a value, if that can be done.

    Args:
        forward: The model on new inputs.
        target: The fit.
        structure: The sites on those inputs.
        extend: The sites that may have grown.
        resample: The sites to draw afresh.
        labels: The arguments that are ignored.
    """
    if both := [name for name in extend if name in resample]:
        raise ValueError(f"Site {both[0]!r} is under both `extend` and `resample`. Choose one.")
    fitted = target.structure.by_name
    forward = with_shared_classes(replace(forward, resampled=resample), target, extend)
    grown = []
    for site in structure.sites:
        is_kept = site.kind in ("latent", "param") or site.name in forward.classes
        if not is_kept or site.name in resample:
            continue
        if site.name not in fitted:
            raise ModelError(
                f"On these arguments the model has a site {site.name!r} that was not fitted. Call "
                f"it as in the fit, or pass `resample={site.name!r}` to draw that from its prior."
            )
        if site.shape != (old := fitted[site.name].shape):
            if site.name not in extend or not has_grown(old, site.shape):
                raise _shape_error(target, site, forward.call)
            grown.append((site.name, old))
    kept = [s.name for s in random_sites(structure) if s.name in fitted and s.name not in resample]
    kept = [n for n in kept if fitted[n].kind == "latent" or n in forward.classes]
    own = by_row(target, kept)
    if own and not begins_with(forward.call, target.call, labels):
        raise _row_error(fitted[own[0]])
    return replace(forward, grown=tuple(grown))


def has_grown(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether a shape is another with more entries along some axes."""
    return old != new and len(old) == len(new) and all(map(int.__le__, old, new))


def begins_with(call: Call, training: Call, ignored: tuple[str, ...]) -> bool:
    """Whether each array among a call's arguments begins with that of the training call."""
    old = training.data
    return all(
        np.ndim(x) == np.ndim(old[name])
        and is_same(np.asarray(x)[corner(old[name].shape)], old[name])
        for name, x in call.data.items()
        if name in old and name not in ignored
    )


def is_same(new: Any, old: Any) -> bool:
    """Whether an array has the values of one that was fitted, in the precision of that one."""
    return np.array_equal(np.asarray(new, old.dtype), old, equal_nan=True)


class _Given(Messenger):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.frozen, self.shapes = call.frozen, dict[str, tuple[int, ...]]()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            for kind, data in msg["kwargs"]["substitute_stack"]:
                if kind == "condition" and isinstance(data, Mapping):
                    self.shapes |= {n: jnp.shape(x) for n, x in data.items() if x is not None}
        elif msg["type"] == "sample" and msg["is_observed"]:
            self.shapes.setdefault(msg["name"], jnp.shape(msg["value"]))


def given_shapes(call: Call, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """The shape of each value that a call gives to an observed site."""
    found = {}

    def trace(call: Call) -> None:
        handler = _Given(call)
        run(handler, lambda s: fresh_draw(s) if s["type"] == "sample" else None, sizes=sizes)
        found.update(handler.shapes)

    jax.eval_shape(trace, call)
    return found


def _row_error(site: Site) -> ModelError:
    return ModelError(
        f"Site {site.name!r} has a latent value for each training row, which says nothing of other "
        f"rows. Pass `resample={site.name!r}` to draw it from its prior. To keep the fitted "
        f"values, pass the training rows followed by the new ones, with `extend={site.name!r}`."
    )


def _shape_error(target: Target, site: Site, call: Call) -> ModelError:
    name, old = site.name, target.structure.by_name[site.name].shape
    shapes = ", ".join(f"`{key}` {np.shape(x)}" for key, x in call.data.items())
    message = (
        f"Site {name!r} was fitted with shape {old}, but these arguments ({shapes}) give it shape "
        f"{site.shape}."
    )
    if site.kind == "param" or site.process:
        return ModelError(f"{message} Pass the features that the model was fitted on.")
    if by_row(target, [name]):
        return ModelError(f"{message} {_row_error(site)}")
    grown = f"If it has grown by new groups or steps at its end, pass `extend={name!r}`."
    shrunk = "If it has groups, count those of the fit and keep their numbers."
    return ModelError(
        f"{message} {grown if has_grown(old, site.shape) else shrunk} If all of them are new, pass "
        f"`resample={name!r}`. Otherwise pass the features that the model was fitted on."
    )
