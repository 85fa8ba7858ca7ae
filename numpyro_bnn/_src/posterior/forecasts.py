"""Forecasts: the steps of a series that lie past its history."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.model.arguments.arrays import to_array
from numpyro_bnn._src.model.call import Arguments, positional_names
from numpyro_bnn._src.model.checks.data import check_data
from numpyro_bnn._src.model.checks.indices import check_indices
from numpyro_bnn._src.model.dependence import is_network
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families.continuation import corner
from numpyro_bnn._src.model.sites import Site, Structure, inspect_arguments
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import check_count, fixed_key
from numpyro_bnn._src.posterior.base import BasePosterior
from numpyro_bnn._src.posterior.evaluation.forward import Forward, on_training_data
from numpyro_bnn._src.posterior.evaluation.growth import Future
from numpyro_bnn._src.posterior.inputs.binding import aliases, plate_sizes, without_labels
from numpyro_bnn._src.posterior.inputs.extension import (
    begins_with,
    covering,
    given_shapes,
    has_grown,
    is_same,
    random_sites,
)
from numpyro_bnn._src.posterior.members import distributions, shares
from numpyro_bnn._src.posterior.prediction import Prediction

Shape = tuple[int, ...]


class Forecast(Prediction):
    """The `Prediction` of `Posterior.forecast`, whose draws are whole paths."""

    _paths: Callable[[jax.Array, int], np.ndarray]
    _history: np.ndarray | None  # The site's observed values, with the steps on the axis `_axis`.
    _axis: int

    def sample(self, rng_key: jax.Array, num_samples: int | None = None) -> np.ndarray:
        """Draws paths, in each of which every step follows from the steps before it.

        Args:
            rng_key: A JAX key.
            num_samples: The number of paths. By default there is one for each posterior draw.

        Returns:
            An array of shape ``(num_samples, *shape)``. Classes are given by their labels.
        """
        check_count("num_samples", num_samples, optional=True)
        paths = self._paths(rng_key, num_samples or self.num_samples)
        return self.classes[paths.astype(int)] if self.is_classification else paths


def forecast(
    posterior: BasePosterior,
    rng_key: jax.Array,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    name: str | None,
    num_samples: int | None,
) -> Forecast:
    """See `Posterior.forecast`."""
    target = posterior.target
    vector = np.asarray(posterior.sample_unconstrained(fixed_key(), 1))
    forward, site, history = _bind(target, args, dict(kwargs or {}), name, vector)
    assert forward.future is not None
    # A recursion with no network in it is run as it is, since its powers are far from linear.
    linearize = None if posterior.record.is_linearized and is_network(target) else False
    parts = shares(posterior, rng_key, num_samples or posterior._count_draws(is_random=True))
    try:
        stacked = distributions(parts, forward, site, linearize)
    except NotImplementedError:
        forward = replace(forward, future=replace(forward.future, has_density=False))
        site = replace(site, kind="deterministic", family=None)
        stacked = distributions(parts, forward, site, linearize)
    found = Forecast(stacked, site, posterior.model)
    found._paths = functools.partial(_paths, posterior, forward, site.name, linearize)
    found._history, found._axis = history, forward.future.axis  # type: ignore[union-attr]
    return found


def _paths(
    posterior: BasePosterior,
    forward: Forward,
    name: str,
    linearize: bool | None,
    rng_key: jax.Array,
    count: int,
) -> np.ndarray:
    parts = [share.lazily(forward, linearize) for share in shares(posterior, rng_key, count)]
    paths = [own.values(vectors, key, (name,))[name] for own, vectors, key in parts]
    return np.stack(paths, axis=1).reshape(-1, *paths[0].shape[1:])[:count]


def _bind(
    target: Target, args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None, vector: Any
) -> tuple[Forward, Site, np.ndarray | None]:
    """The forward map of a forecast, the steps that it gives, and their site's history."""
    fitted, call = target.structure, target.call
    observed, sources = fitted.names("observed"), tuple(s.source for s in fitted.sites if s.source)
    args, kwargs = without_labels(call.model, *_without_held_labels(target, args, kwargs), sources)
    arguments = Arguments(
        call.model, args, kwargs, dict(target.columns), target.as_given, enumerates=call.enumerates
    )
    sizes = plate_sizes(target, arguments, sources)
    drawn = [x for name in observed for x in aliases(fitted, name) if x not in target.layout.names]
    inspection = inspect_arguments(arguments, sizes, tuple(drawn))
    check_data(inspection)
    structure, given = inspection.structure, given_shapes(inspection.call, sizes)
    missing = [name for name in drawn if fitted.by_name[name].is_integrated_out]
    observed = tuple(n for n in structure.names("observed") if n in drawn and n not in missing)
    unmasked = [name for name in observed if name not in fitted.names("observed")]
    if gaps := [name for name in unmasked if structure.by_name[name].is_scanned]:
        raise ModelError(f"Site {gaps[0]!r} has gaps in its history. Pass its `obs_mask`.")
    training = jax.device_get(on_training_data(target).values(vector, fixed_key(), observed))
    history = {name: x[0] for name, x in training.items() if name not in given}
    listed = Structure(tuple(s for s in structure.sites if s.name not in missing), ())
    name = f"{name}_observed" if f"{name}_observed" in observed else name
    site, axis, start = _steps(fitted, listed, given, name)
    check_indices(inspection, [site.name])

    future = Future(history, axis, start, site.kind == "observed")
    forward = Forward(inspection.call, target.params, None, target.layout, noise="joint")
    forward = replace(forward, sizes=tuple(sizes.items()), future=future)
    names = [x.name for x in random_sites(structure)]
    extend, new = (tuple(n for n in names if (n in fitted.by_name) == x) for x in (True, False))
    forward = covering(forward, target, structure, extend, new, tuple(call.data))
    whole = replace(forward, future=replace(future, start=0)).values(vector, fixed_key(), observed)
    if history or forward.grown or forward.classes or fitted.processes():
        _require_training_history(target, forward, training, given, jax.device_get(whole))
    shape = tuple(size - start * (i == axis) for i, size in enumerate(site.shape))
    past = np.take(whole[site.name][0], range(start), axis) if site.name in whole else None
    return forward, replace(site, shape=shape, masked=False), past


def _without_held_labels(
    target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """GPs and ready-made models need labels for all rows or none, and hold their history anyway."""
    model, data = target.call.model, target.call.data
    is_encoded = isinstance(model, EncodedModel)
    positional = dict(zip(positional_names(model, len(args)), args, strict=True))
    for name in ["y"] if is_encoded else [site.source for site in target.structure.processes()]:
        holder = positional if name in positional else kwargs
        if name and (labels := holder.get(name)) is not None:
            labels = model.encode_targets(labels) if is_encoded else to_array(labels)  # type: ignore[attr-defined]
            if not is_same(labels, data[name]):
                raise _history_error()
            holder[name] = None
    return tuple(positional.values()), kwargs


def _steps(
    fitted: Structure, structure: Structure, given: Mapping[str, Shape], name: str | None
) -> tuple[Site, int, int]:
    """The site to forecast, the axis of its steps, and how many of them are history."""
    sites = [s for s in structure.sites if s.kind in ("observed", "latent", "deterministic")]
    old = {s.name: given.get(s.name, s.shape) for s in fitted.sites}
    series = {s.name: s for s in sites if s.name in old and has_grown(old[s.name], s.shape)}
    new = {site.name: site for site in sites if site.name not in old}
    usual = [n for n, site in series.items() if site.kind == "observed"] or list(new)
    if not usual:
        raise ModelError(
            "On these arguments the model has no steps past the values that it observes. Pass the "
            "inputs of the history followed by those of the future, and no labels for the future, "
            "not even masked ones. You may leave out the labels. In a `scan`, run over all the "
            "steps, and give the history by `numpyro.handlers.condition(data=...)` around it."
        )
    if (name := usual[0] if name is None and len(usual) == 1 else name) in new:
        return new[name], 0, 0
    if name not in series:
        raise ValueError(f"`site` must name one of {[*series, *new]} to forecast; got {name!r}.")
    axis, start = _growth(series[name], old[name])
    if series[name].kind != "observed" and usual[0] in series:  # The history may be a longer one.
        own, known = _growth(series[usual[0]], old[usual[0]])
        start += known - fitted.by_name[usual[0]].shape[own]
    return series[name], axis, start


def _growth(site: Site, old: Shape) -> tuple[int, int]:
    axes = [axis for axis, size in enumerate(old) if size < site.shape[axis]]
    if len(axes) > 1:
        raise ModelError(
            f"Site {site.name!r} has grown from shape {old} to {site.shape}, but a forecast has "
            "one axis of steps. For new groups, use `predict` with `extend`."
        )
    return axes[0], old[axes[0]]


def _require_training_history(
    target: Target,
    forward: Forward,
    training: Mapping[str, np.ndarray],
    given: Mapping[str, Shape],
    values: Mapping[str, np.ndarray],
) -> None:
    """Fitted states belong to the training data, and later values would not inform them."""
    is_kept = all(
        given[name] == old.shape[1:] and is_same(values[name][corner(old.shape)], old)
        for name, old in training.items()
        if name in given
    )
    if not is_kept or not begins_with(forward.call, target.call, ()):
        raise _history_error()


def _history_error() -> ModelError:
    return ModelError(
        "This forecast continues what was fitted to the training data, so its arguments must "
        "begin with that data and observe no more. Fit the model to the history that you have. "
        "For rows that do not follow on from it, use `predict`."
    )
