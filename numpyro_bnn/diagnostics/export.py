"""The one converter to ArviZ, for both of its generations."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.layout import Layout
from numpyro_bnn.core.options import as_key, check_count
from numpyro_bnn.core.target import Target
from numpyro_bnn.diagnostics.pointwise import Pointwise
from numpyro_bnn.posterior import Draws, Posterior, mixture
from numpyro_bnn.posterior.forward import Forward, on_training_data
from numpyro_bnn.posterior.posterior import refreshed
from numpyro_bnn.posterior.shares import linearization_center, shares

Dims = Sequence[str | None]
Variables = dict[str, tuple[np.ndarray, Dims]]

_STAT_NAMES = {"accept_prob": "acceptance_rate", "num_steps": "n_steps"}
_PRIOR_DRAWS = 500
_POINT_DRAWS = 100


def to_arviz(posterior: Posterior, rng_key: jax.Array, *, num_samples: int | None = None) -> Any:
    """Exports a posterior as ``InferenceData`` (ArviZ 0.x) or as a ``DataTree`` (ArviZ 1.x).

    The groups are ``posterior``, ``log_likelihood``, ``posterior_predictive``, ``sample_stats``,
    ``prior``, ``prior_predictive``, ``observed_data`` and ``constant_data``. The log-likelihood is
    pointwise, untempered and of all the data, less any masked points. An improper prior has no
    draws, and so no groups. Draws from an approximation form a single chain, so that no R-hat
    speaks for them.

    Args:
        posterior: A fitted model.
        rng_key: Makes the draws.
        num_samples: The number of draws in all. By default all those of a sampler, or
            ``posterior.default_num_samples``.
    """
    check_count("num_samples", num_samples, optional=True)
    posterior = refreshed(posterior)
    target, structure = posterior.target, posterior.target.structure
    draw_key, prior_key = jax.random.split(as_key(rng_key))
    observed, is_ensemble = structure.names("observed"), posterior.kind == "ensemble"

    def labelled(values: Mapping[str, Any], leading: tuple[int, ...]) -> Variables:
        return {
            name: (np.reshape(x, leading + x.shape[1:]), structure.by_name[name].dims)
            for name, x in jax.device_get(values).items()
        }

    parts: list[Any] = []
    are_chains = (posterior.members[0] if is_ensemble else posterior).kind == "mcmc"
    for member, key, count in shares(posterior, draw_key, num_samples):
        if is_ensemble and member.kind == "point" and num_samples is None:
            count = -(-_POINT_DRAWS // len(posterior.members))
        is_counted = num_samples is not None or (is_ensemble and not are_chains)
        found, stats, points = _fitted(member, key, count if is_counted else None)
        leading = stats["lp"].shape
        part = {group: labelled(values, leading) for group, values in found.items()}
        parts.append(part | {"sample_stats": {name: (x, ()) for name, x in stats.items()}})
    groups = {group: _joined([x[group] for x in parts], 1 - are_chains) for group in parts[0]}
    if is_ensemble:  # That of a member is not the mixture's.
        groups["sample_stats"].pop("log_q", None)
    count = min(groups["sample_stats"]["lp"][0].size, _PRIOR_DRAWS)
    prior, prior_predictive = _prior(target, prior_key, count)
    groups["prior"] = labelled(prior, (1, count))
    groups["prior_predictive"] = labelled(prior_predictive, (1, count))
    values = {name: x[None] for name, x in points.values.items() if name in observed}
    groups["observed_data"], groups["constant_data"] = labelled(values, ()), _constants(target)

    coords = dict(getattr(posterior.model, "coords", {}))
    for name, kept in points.kept.items():
        if not kept.all():
            coords[f"{name}_point"] = np.flatnonzero(kept)
            _drop_masked(groups, name, kept)
    attrs = {
        "inference_library": "numpyro_bnn",
        "method": posterior.method,
        "temperature": posterior.temperature,
        "temper": posterior.temper,
    }
    if posterior.log_evidence is not None:
        attrs["log_evidence"] = posterior.log_evidence
    return _container(groups, coords, attrs)


def _fitted(
    posterior: Posterior, rng_key: jax.Array, num_samples: int | None
) -> tuple[dict[str, Any], dict[str, np.ndarray], Pointwise]:
    """The groups of the posterior's draws, pooled, and their statistics by chain and draw."""
    target, (draw_key, forward_key, predictive_key) = posterior.target, jax.random.split(rng_key, 3)
    vectors, stats = _draws(posterior, draw_key, num_samples)
    pooled = vectors.reshape(np.prod(vectors.shape[:2]), target.layout.size)
    forward = partial(on_training_data, target, linearization_center(posterior))
    points = Pointwise(target, forward(), pooled, forward_key)
    parameters = target.structure.names("latent", "deterministic")
    groups = {
        "posterior": on_training_data(target).values(pooled, forward_key, parameters),
        "log_likelihood": points.log_likelihood,
        "posterior_predictive": _predictive(target, forward, pooled, predictive_key),
    }
    return groups, stats, points


def _joined(parts: list[Variables], axis: int) -> Variables:
    if len(parts) == 1:
        return parts[0]
    return {
        n: (np.concatenate([x[n][0] for x in parts], axis), d) for n, (_, d) in parts[0].items()
    }


def _draws(
    posterior: Posterior, rng_key: jax.Array, num_samples: int | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Positions and their statistics, by chain and draw."""
    held, stats = posterior.distribution, {}
    if isinstance(held, Draws) and posterior.kind != "point":
        chains, length = held.values.shape[:2]
        count = length if num_samples is None else int(np.clip(num_samples // chains, 1, length))
        kept = np.linspace(0, length - 1, count).astype(int)
        vectors = held.values[:, kept]
        stats = {_STAT_NAMES.get(n, n): x[:, kept] for n, x in posterior.sample_stats.items()}
    else:  # A point is repeated, so that its predictive has draws.
        is_point = posterior.kind == "point"
        count = num_samples or (_POINT_DRAWS if is_point else posterior.default_num_samples)
        vectors = np.asarray(posterior.sample_unconstrained(rng_key, count))[None]
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    else:
        stats["lp"] = -np.stack([_energies(posterior.target, chain) for chain in vectors])
    if not isinstance(held, Draws):
        stats["log_q"] = np.asarray(_log_prob(held, vectors))
    return vectors, stats


@compiled
def _log_prob(held: Any, vectors: jax.Array) -> jax.Array:
    return jax.vmap(jax.vmap(held.log_prob))(vectors)


@compiled
def _energies(target: Target, vectors: jax.Array) -> jax.Array:
    return jax.lax.map(lambda vector: target.energy(target.layout.unravel(vector)), vectors)


def _predictive(
    target: Target, forward: Callable[..., Forward], vectors: Any, rng_key: jax.Array
) -> Any:
    """Fresh draws of each observed site. The others keep their values, as in `predict`."""
    draws = {}
    for i, name in enumerate(target.structure.names("observed")):
        with contextlib.suppress(NotImplementedError):  # It has a density, but no sampler.
            stacked = forward((name,)).distributions(vectors, rng_key, (name,))[name]
            shape = target.structure.by_name[name].shape
            draws[name] = mixture.sample(stacked, shape, jax.random.fold_in(rng_key, 2**31 - 1 - i))
    return draws


def _prior(target: Target, rng_key: jax.Array, count: int) -> tuple[Any, Any]:
    """Prior draws of the parameters, and of the observed sites under them."""
    forward = partial(Forward, target.call, target.params, None, Layout((), ()))
    vectors, names = np.zeros((count, 0)), target.structure.names("latent", "deterministic")
    try:
        values = forward().values(vectors, rng_key, names)
    except NotImplementedError:  # An improper prior.
        return {}, {}
    return values, _predictive(target, forward, vectors, rng_key)


def _constants(target: Target) -> Variables:
    """The inputs. An axis of rows takes the rows' name."""
    sites = [target.structure.by_name[name] for name in target.structure.names("observed")]
    row_dims = {site.shape[0]: site.dims[0] for site in sites if site.shape}
    labels = {site.source for site in sites} | {site.name for site in sites}
    return {
        name: (np.asarray(x), (row_dims.get(len(x)),))
        for name, x in target.call.data.items()
        if name not in labels
    }


def _drop_masked(groups: dict[str, Variables], name: str, kept: np.ndarray) -> None:
    """Leaves a site's unmasked points, along one axis: LOO must not count the others."""
    for group in ("log_likelihood", "posterior_predictive", "prior_predictive", "observed_data"):
        if name in groups.get(group, {}):
            values, dims = groups[group][name]
            values = values[kept] if group == "observed_data" else values[:, :, kept]
            groups[group][name] = values, (f"{name}_point", *dims[kept.ndim :])


def _safe(name: str) -> str:
    """netCDF reads "/" as a separator of groups."""
    return name.replace("/", ".")


def _dataset(variables: Variables, leading: tuple[str, ...], coords: Mapping[str, Any]) -> Any:
    import xarray

    taken = {_safe(name) for name in variables} | {"chain", "draw"}
    sizes: dict[str, int] = {}
    data = {}
    for name, (values, hinted) in variables.items():
        dims = list(leading)
        for axis, size in enumerate(values.shape[len(leading) :]):
            dim = _safe(hinted[axis] or "") if axis < len(hinted) else ""
            if not dim or dim in taken or dim in dims or sizes.setdefault(dim, size) != size:
                dim = f"{_safe(name)}_dim_{axis}"
            dims.append(dim)
        safe = _safe(name) + "_" * (name in ("chain", "draw"))
        data[safe] = dims, values
    dataset = xarray.Dataset(data)
    labels = {_safe(dim): values for dim, values in coords.items()}
    return dataset.assign_coords(
        {
            dim: np.asarray(labels[dim]) if len(labels.get(dim, ())) == size else np.arange(size)
            for dim, size in dataset.sizes.items()
        }
    )


def _container(groups: dict[str, Variables], coords: Mapping[str, Any], attrs: Any) -> Any:
    import arviz
    import xarray

    datasets = {}
    for name, variables in groups.items():
        if variables:
            leading = () if name.endswith("_data") else ("chain", "draw")
            own = attrs | ({"sample_dims": list(leading)} if leading else {})
            datasets[name] = _dataset(variables, leading, coords).assign_attrs(own)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(attrs=attrs, **datasets)
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **datasets})
