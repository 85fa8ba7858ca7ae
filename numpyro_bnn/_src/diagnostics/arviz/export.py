"""`to_arviz`, for both ArviZ 0.x and ArviZ 1.x."""

import json
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.diagnostics.arviz.groups import (
    FITTED,
    PRIOR,
    PRIOR_DRAWS,
    Chunk,
    Groups,
    chain_shape,
    pointwise,
)
from numpyro_bnn._src.diagnostics.arviz.labels import Dims, axis_labels, axis_names
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.weighting.factors import warn_of_factors
from numpyro_bnn._src.options import as_key, chosen_names
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.evaluation import chunks
from numpyro_bnn._src.posterior.members import shares, split_count
from numpyro_bnn._src.posterior.pointwise import Pointwise
from numpyro_bnn._src.posterior.posterior import refreshed
from numpyro_bnn._src.runtime.compiled import briefly
from numpyro_bnn._src.runtime.noise import split

if TYPE_CHECKING:
    import arviz
    import xarray

Variables = dict[str, tuple[np.ndarray, Dims]]

_GROUPS = (*FITTED, *PRIOR, "observed_data", "constant_data")
_BY_POINT = ("log_likelihood", "posterior_predictive", "prior_predictive", "observed_data")
_POINT_DRAWS = 100  # A point estimate is repeated, so that its predictive distribution has draws.
_MAX_CONSTANT_BYTES = 10**8  # A larger input is not copied into the export unless it is asked for.


@briefly()
def to_arviz(
    posterior: Posterior,
    rng_key: jax.Array,
    *,
    num_samples: int | None = None,
    groups: Collection[str] | None = None,
    sites: Collection[str] | None = None,
    coords: Mapping[str, ArrayLike] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> "arviz.InferenceData | xarray.DataTree":
    """Exports a posterior to ArviZ, for its summaries, plots and model comparison.

    The groups are ``posterior``, ``log_likelihood``, ``log_prior``, ``posterior_predictive``,
    ``sample_stats``, ``prior``, ``prior_predictive``, ``observed_data`` and ``constant_data``. The
    log-likelihood is pointwise and untempered, and covers all the data except masked points. What
    cannot be drawn, as from an improper prior, is left out with a warning. Draws from an
    approximation are exported as a single chain, since R-hat would say nothing about them.

    Args:
        posterior: The fit to export, from any method.
        rng_key: A JAX key. The draws are the same whichever groups and sites are exported.
        num_samples: The total number of draws, to which a sampler's chains are thinned. By default
            it is all the draws of a sampler, or ``posterior.default_num_samples`` of an
            approximation. Lower it to save memory.
        groups: The groups to export. By default all are exported, but ``constant_data`` omits any
            input of over 100 MB, and the attribute ``left_out`` names it.
        sites: The latent and deterministic sites to put in ``posterior`` and ``prior``. By default
            all are included.
        coords: The labels along each dimension, by its name. By default they count from 0, except
            where a ready-made model supplies them.
        dims: The names of the axes of each site or argument, without those of chains and draws. By
            default an axis takes the name of its plate, or of the site's ``infer["dims"]``.

    Returns:
        An ``InferenceData`` with ArviZ 0.x, or an ``xarray.DataTree`` with ArviZ 1.x. Its
        attributes record the method and the temperature.

    Raises:
        ValueError: The export would not fit in memory, or ``coords`` or ``dims`` do not suit the
            model. This is found before any work is done.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> method = bnn.methods.laplace()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> groups = ["posterior", "log_likelihood"]
        >>> data = bnn.to_arviz(posterior, key, num_samples=100, groups=groups)
        >>> round(float(data.posterior["slope"].mean()), 1)
        2.0
        >>> data.log_likelihood["y"].shape  # Chains, draws and rows.
        (1, 100, 20)
    """
    posterior, rng_key = refreshed(posterior), as_key(rng_key)
    target, structure = posterior.target, posterior.target.structure
    valid = structure.names("latent", "deterministic")
    wanted = Groups(
        target, chosen_names("groups", groups, _GROUPS), chosen_names("sites", sites, valid)
    )
    inputs = _inputs(target) if "constant_data" in wanted.names else {}
    left_out = [n for n, x in inputs.items() if groups is None and _bytes(x) > _MAX_CONSTANT_BYTES]
    inputs = {name: x for name, x in inputs.items() if name not in left_out}
    axes = axis_names(target, dims)
    labels = axis_labels(target, axes, coords)
    _warn_of_factors(target, wanted.names)
    shape, leading = _shapes(posterior, num_samples)
    total = math.prod(leading)
    _check_size(wanted, total, total // shape[1], inputs)

    draw_key, prior_key = split(rng_key, 2)
    parts = shares(posterior, draw_key, num_samples)
    points = pointwise(*parts[0][:2], shape) if set(_BY_POINT) & set(wanted.names) else None
    kept = _kept_points(points) if points else {}

    def labelled(found: Iterator[Chunk], leading: tuple[int, ...]) -> dict[str, Variables]:
        order: dict[str, list[str]] = {}  # A pytree sorts its keys.

        def unmasked(chunk: dict[str, Any]) -> dict[str, Any]:
            order.update({group: list(arrays) for group, arrays in chunk.items()})
            for group in set(_BY_POINT) & set(chunk):  # LOO must not count a masked point.
                for name, x in chunk[group].items():
                    if points and group != "log_likelihood" and name in points.masks:
                        x = _blanked(x, points.masks[name], points.points_of(name))
                    own = kept.get((group, name))
                    chunk[group][name] = x if own is None else np.asarray(x)[:, own]
            return chunk

        def variable(group: str, name: str) -> tuple[np.ndarray, Dims]:
            x = np.asarray(arrays[group][name])
            names: Dims = () if group in ("sample_stats", "log_prior") else axes[name]
            if (own := kept.get((group, name))) is not None:
                by_row = labels.get(names[0] or "") if own.ndim == 1 else None
                is_joined = points and not np.array_equal(own, points.points_of(name))
                names = (dim := f"{name}_{'row' if is_joined else 'point'}", *names[own.ndim :])
                labels[dim] = np.flatnonzero(own) if by_row is None else by_row[own]
            return x.reshape(leading + x.shape[1:]), names

        arrays = chunks.collect(((span, unmasked(x)) for span, x in found), math.prod(leading))
        return {group: {n: variable(group, n) for n in names} for group, names in order.items()}

    data: dict[str, Variables] = {}
    if set(FITTED) & set(wanted.names):
        fitted = (
            (chunks.shifted(span, i * math.prod(shape)), found)
            for i, (member, key, _) in enumerate(parts)
            for span, found in wanted.fitted(member, key, shape)
        )
        data |= labelled(fitted, leading)
    if posterior.record.is_ensemble:  # That of a member is not the mixture's.
        data.get("sample_stats", {}).pop("log_q", None)
    count = min(total, PRIOR_DRAWS)
    data |= labelled(wanted.prior(prior_key, count), (1, count))
    if points and "observed_data" in wanted.names:
        own = {n: x[None] for n, x in points.values.items() if n in structure.names("observed")}
        data |= labelled(iter([(slice(0, 1), {"observed_data": own})]), ())
    data["constant_data"] = {name: (np.asarray(x), axes[name]) for name, x in inputs.items()}

    reasons = dict(wanted.undrawn)
    if "log_likelihood" in wanted.names and not target.likelihood and structure.names("factor"):
        reasons["log_likelihood"] = "a factor counts as prior unless `likelihood` names it"
    if reasons:
        warnings.warn(
            f"The export leaves out {list(reasons)}: {'; '.join(dict.fromkeys(reasons.values()))}. "
            "To export the rest without this warning, name it in `groups`.",
            stacklevel=2,
        )
    left_out += reasons
    # ArviZ's own provenance attributes differ between its generations, so they are not used.
    attrs: dict[str, object] = {
        "inference_library": "numpyro_bnn",
        "method": posterior.method,
        "temperature": posterior.temperature,
        "temper": posterior.temper,
    }
    if scales := posterior.prior_scales:
        attrs["prior_scales"] = json.dumps(scales)
    if posterior.record.learned is not None:
        attrs["learned"] = ", ".join(posterior.record.learned)
    if posterior.log_evidence is not None:
        attrs["log_evidence"] = posterior.log_evidence
    if posterior.record.interrupted is not None:
        attrs["interrupted"] = float(posterior.record.interrupted)
    if left_out:
        attrs["left_out"] = ", ".join(left_out)
    return _container(data, labels, attrs)


def _shapes(
    posterior: Posterior, num_samples: int | None
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The chains and draws of each member, and of the export."""
    (members, each), is_ensemble = split_count(posterior, num_samples), posterior.record.is_ensemble
    are_chains = members[0].record.is_chain
    count = each if num_samples is not None or (is_ensemble and not are_chains) else None
    if members[0].record.is_point and num_samples is None:
        count = -(-_POINT_DRAWS // len(members))
    chains, draws = shape = chain_shape(members[0], count)
    if is_ensemble and not are_chains:
        return shape, (1, len(members) * chains * draws)
    return shape, (len(members) * chains, draws)


def _bytes(array: jax.Array | np.ndarray) -> int:
    return array.size * array.dtype.itemsize


def _check_size(wanted: Groups, total: int, step: int, inputs: Mapping[str, Any]) -> None:
    def sizes(count: int) -> dict[str, int]:
        return wanted.sizes(count) | {"constant_data": sum(map(_bytes, inputs.values()))}

    listed = ", ".join(f"{name} {x / 1e9:,.1f} GB" for name, x in sizes(total).items() if x >= 5e7)
    what, remedy = f"this model for ArviZ ({listed})", "name the `groups` and `sites` that you need"
    chunks.check_draws(total, lambda count: sum(sizes(count).values()), what, remedy, step)


def _inputs(target: Target) -> dict[str, Any]:
    sites = [target.structure.by_name[name] for name in target.structure.names("observed")]
    labels = {site.source for site in sites} | {site.name for site in sites}
    return {name: x for name, x in target.call.data.items() if name not in labels}


def _warn_of_factors(target: Target, groups: Collection[str]) -> None:
    if {"log_likelihood", "log_prior"} & set(groups):
        effect = "`log_likelihood` leaves it out, and `az.loo` and `az.compare` would mislead"
        warn_of_factors(target.structure, target.likelihood, effect, stacklevel=4)


def _kept_points(points: Pointwise) -> dict[tuple[str, str], np.ndarray]:
    """By group and site, which points are exported, if some are masked."""
    kept = {(group, name): points.points_of(name) for group in _BY_POINT for name in points.masks}
    kept |= {("log_likelihood", name): x for name, x in points.kept.items()}
    return {place: x for place, x in kept.items() if not x.all()}


def _blanked(draws: Any, mask: np.ndarray, points: np.ndarray) -> Any:
    """Draws with NaN for the masked elements of a point that also has others."""
    if mask[points].all():
        return draws
    mask = mask.reshape(mask.shape + (1,) * (draws.ndim - 1 - mask.ndim))
    return np.where(mask, draws, np.float32("nan"))


def _safe(name: str) -> str:
    """netCDF reads "/" as a separator of groups."""
    return name.replace("/", ".")


def _dataset(
    variables: Variables, leading: tuple[str, ...], coords: Mapping[str, np.ndarray]
) -> "xarray.Dataset":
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
            dim: labels[dim] if len(labels.get(dim, ())) == size else np.arange(size)
            for dim, size in dataset.sizes.items()
        }
    )


def _container(
    groups: dict[str, Variables], coords: Mapping[str, np.ndarray], attrs: dict[str, object]
) -> "arviz.InferenceData | xarray.DataTree":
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
