"""Drawing values and data from a model's prior, and putting the data in the model's arguments."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.processes.messages import Processes
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tracing import bijector, constraining, run
from numpyro_bnn._src.model.weighting.missing import kept_entries
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.runtime.compiled import compiled


class _Source(NamedTuple):
    """Where a site's unmasked values come from: ``offset + slope * argument.flat[indices]``."""

    argument: str
    indices: np.ndarray
    offset: np.ndarray | float = 0
    slope: np.ndarray | float = 1


class _Draw(NamedTuple):
    """The model at a prior draw: its flat position, and all else by sample site."""

    vector: Any
    values: dict[str, Any]
    draws: dict[str, Any]
    kept: dict[str, Any]
    is_scaled: dict[str, Any]


@compiled
def _run(target: Target, rng_key: jax.Array) -> _Draw:
    prior_key, data_key = jax.random.split(rng_key)
    trace = run(target.call, constraining(target.params), prior_key, processes=Processes("joint"))
    values, draws, kept, is_scaled = {}, {}, {}, {}
    for i, name in enumerate(target.structure.names("latent", "observed")):
        site, shape = trace[name], target.structure.by_name[name].shape
        fn = site["fn"]
        kept[name] = kept_entries(fn, shape)
        values[name] = jnp.broadcast_to(site["value"], shape)
        is_scaled[name] = jnp.any(jnp.asarray(1 if site["scale"] is None else site["scale"]) != 1)
        if site["is_observed"]:  # One distribution may serve many rows, with no plate to say so.
            each = fn.expand(shape[: len(shape) - fn.event_dim])
            draws[name] = each.sample(jax.random.fold_in(data_key, i))
    position = {name: bijector(trace[name]).inv(values[name]) for name in target.layout.names}
    return _Draw(target.layout.ravel(position), values, draws, kept, is_scaled)


def with_data(call: Call, data: dict[str, np.ndarray]) -> Call:
    """The call with other values of some arguments."""
    return replace(call, arrays=call.arrays | jax.device_put(data))


class Simulator:
    """Draws from the joint distribution of a target's latent and observed sites.

    Attributes:
        kept: By latent and observed site, which entries no mask hides.
        arguments: The arguments that hold the observed values.
    """

    def __init__(self, target: Target) -> None:
        structure, self._target = target.structure, target
        if factors := structure.names("factor"):
            raise ModelError(
                f"The `factor` {factors[0]!r} changes the posterior, but has no draws to simulate. "
                "Write it as a sample site with a distribution."
            )
        if not (observed := structure.names("observed")):
            raise ModelError(
                "The model observes nothing on these arguments. Pass its targets too: their values "
                "are replaced, so zeros of the right shape will do."
            )
        first = self._at({}, fixed_key())
        if scaled := [name for name, is_scaled in first.is_scaled.items() if is_scaled]:
            raise ModelError(
                f"The density of site {scaled[0]!r} is scaled, so the posterior is not that of the "
                "model's own draws. Take out the `scale` or `temper` handler."
            )
        self.kept = first.kept
        self._sources = {name: self._source(structure.by_name[name]) for name in observed}
        self.arguments = tuple({source.argument: None for source in self._sources.values()})
        before = structure.sites[: structure.sites.index(structure.by_name[observed[0]])]
        self._early = [site.name for site in before if site.kind == "latent"]

    def _at(self, data: dict[str, np.ndarray], rng_key: jax.Array) -> _Draw:
        target = replace(self._target, call=with_data(self._target.call, data))
        return jax.device_get(_run(target, rng_key))

    def _source(self, site: Site) -> _Source:
        arrays, kept = self._target.call.arrays, self.kept[site.name]
        if site.source in arrays and arrays[site.source].size == kept.size:
            return _Source(site.source, np.flatnonzero(kept))
        names = [name for name, x in arrays.items() if x.size >= kept.sum()]
        found = [source for name in names if (source := self._find_in(site, name))]
        if len(found) != 1:
            raise ModelError(
                f"The value observed at site {site.name!r} is not a part of one array among the "
                "arguments, so simulated data cannot take its place. Compute it outside the model "
                "and pass it in, and read no sizes from its values."
            )
        return found[0]

    def _find_in(self, site: Site, name: str) -> _Source | None:
        """Numbers an argument's entries, to see which of them the site observes."""
        array = self._target.call.arrays[name]
        dtype = jnp.result_type(float if array.dtype.kind == "f" else int)

        def seen(numbers: np.ndarray | int) -> np.ndarray:
            data = {name: np.broadcast_to(numbers, array.size).reshape(array.shape).astype(dtype)}
            return self._at(data, fixed_key()).values[site.name][self.kept[site.name]] * 1.0

        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # The model may raise.
            offset = seen(0)
            slope = (seen(array.size) - offset) / array.size
            numbers = (seen(np.arange(array.size)) - offset) / slope
            indices = np.clip(np.rint(numbers), 0, array.size - 1).astype(int)
            if np.all(abs(numbers - indices) < 0.1) and len(np.unique(indices)) == len(indices):
                return _Source(name, indices, offset, slope)
        return None

    def _as_arguments(self, draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        data = {name: np.array(self._target.call.arrays[name]) for name in self.arguments}
        for name, (argument, indices, offset, slope) in self._sources.items():
            values, dtype = (draws[name][self.kept[name]] - offset) / slope, data[argument].dtype
            if (site := self._target.structure.by_name[name]).support == "discrete":
                is_bit = dtype == np.bool_ and site.integers == (0, 1)
                values = np.rint(values)
                dtype = dtype if is_bit else jnp.result_type(dtype, "int32")
            elif dtype.kind != "f":
                dtype = jnp.result_type(float)
            data[argument] = data[argument].astype(dtype)
            data[argument].flat[indices] = values
        return data

    def __call__(self, rng_key: jax.Array) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """A flat position from the prior, and the arguments that hold the data drawn there.

        A distribution may read earlier observations, as in an autoregression. So the draw is
        repeated with one key on its own result, and each turn settles at least one more entry.
        """
        first = found = self._at({}, rng_key)
        for _ in range(1 + sum(len(source.indices) for source in self._sources.values())):
            data, last = self._as_arguments(found.draws), found
            found = self._at(data, rng_key)
            if not all(_same(found.draws[name], last.draws[name]) for name in self._sources):
                continue
            if all(np.isfinite(x[self.kept[name]]).all() for name, x in found.draws.items()):
                self._check(first, found)
            return found.vector, data
        raise ModelError(
            f"A distribution reads the very data that it describes ({', '.join(self.arguments)}), "
            "so the model has no draws. Compute such settings outside the model."
        )

    def _check(self, first: _Draw, found: _Draw) -> None:
        for name in self._early:
            if not _same(first.values[name], found.values[name]):
                raise ModelError(
                    f"The prior of site {name!r} reads the observed data, so the model has no "
                    "draws. Compute its settings outside the model."
                )
        for name, source in self._sources.items():
            value, draw = (x[name][self.kept[name]] * 1.0 for x in (found.values, found.draws))
            if np.any(abs(value - draw) > 1e-3 * (abs(draw) + abs(source.offset)) + 1e-6):
                raise ModelError(
                    f"Site {name!r} does not observe what is put in `{source.argument}`. Pass that "
                    "to `obs` as it is, at one site, and move all else into the distribution."
                )


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
