"""The probit predictive, from each logit's mean and variance under the linearised model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.distributions import Blocks, Gaussian, Kronecker
from numpyro_bnn._src.jaxpr.layers import Tapped
from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL, logits_of, unwrap
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.options import check_memory
from numpyro_bnn._src.posterior.base import BasePosterior
from numpyro_bnn._src.posterior.evaluation.chunks import Positions
from numpyro_bnn._src.posterior.evaluation.forward import Forward
from numpyro_bnn._src.posterior.evaluation.mapping import Mapped
from numpyro_bnn._src.posterior.inputs.binding import Inputs, row_arguments
from numpyro_bnn._src.posterior.members import MemberDraws, as_member
from numpyro_bnn._src.posterior.prediction import ProbitPrediction
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.runtime.sources import is_rows

_EXACT_UP_TO = 1000  # Values, each of which then gets a pass through the model.
_DRAWS = 256
_NUMBERS_AT_ONCE = 2**22


def _linear_logits(
    forward: Forward, vector: jax.Array, key: jax.Array, sites: tuple[str, ...]
) -> jax.Array:
    """One site's logits, linearised around the centre."""

    def logits(vector: jax.Array) -> jax.Array:
        site = forward.trace(vector, key)[sites[0]]
        base, shape = unwrap(site["fn"]), jnp.shape(site["value"])
        classes = logits_of(base).shape[-1:] * isinstance(base, CATEGORICAL)
        return jnp.broadcast_to(logits_of(base), shape + classes)

    assert forward.center is not None
    return jnp.add(*jax.jvp(logits, (forward.center,), (vector - forward.center,)))


@compiled
def _of_rows(one_row: Forward, blocks: Blocks, name: str, rows: dict[str, Any]) -> jax.Array:
    """The variances of each row, an output at a time and with no gradient of a factored layer."""
    center = one_row.layout.unravel(one_row.center)

    def variances(row: dict[str, Any]) -> jax.Array:
        arrays = one_row.call.arrays | {key: x[None] for key, x in row.items()}

        def logits(position: Any) -> jax.Array:
            call, choose = replace(one_row.call, arrays=arrays), one_row.params | position
            trace = run(call, constraining(choose), sizes=dict(one_row.sizes))
            return logits_of(unwrap(trace[name]["fn"])).ravel()

        tapped, factored, plain = Tapped(logits, center), {}, []
        for part, sites in zip(blocks.parts, blocks.sites, strict=True):
            layer = tapped.layers.get(sites[0])
            layer = layer and replace(layer, bias=layer.bias if sites[1:] else None)
            if isinstance(part, Kronecker) and layer and _matches(layer, part, sites):
                factored[layer] = part
            else:
                plain.append((part, sites))
        result, inputs, pull = tapped.vjp(factored, [n for _, sites in plain for n in sites])
        rotated = {x: inputs[x.weight] @ part.roots[0] for x, part in factored.items()}
        # A dense layer is applied once, and the gradient of its weights is then an outer product.
        shared = {x: a**2 @ (1 / factored[x].precision) for x, a in rotated.items() if len(a) == 1}

        def variance(output: jax.Array) -> jax.Array:
            of_layers, of_sites = pull(jax.nn.one_hot(output, len(result)))
            total = jnp.zeros(())
            for layer, part in factored.items():
                g = of_layers[layer.weight] @ part.roots[1]
                if layer in shared:
                    total += jnp.sum(shared[layer] * g**2)
                else:
                    total += jnp.sum((rotated[layer].T @ g) ** 2 / part.precision)
            for other, sites in plain:
                gradient = jnp.concatenate([of_sites[site].ravel() for site in sites])
                total += jnp.sum(other.whiten_gradient(gradient) ** 2)
            return total

        return jax.lax.map(variance, jnp.arange(len(result)))

    with jax.default_matmul_precision("highest"):
        return jax.vmap(variances)(rows)


def _matches(layer: Any, part: Kronecker, sites: tuple[str, ...]) -> bool:
    shape = layer.shape[0] + part.has_bias, layer.shape[1]
    own = sites, part.precision.shape, part.outputs_first
    return own == (layer.sites, shape, layer.outputs_first)


def _by_rows(
    forward: Forward, blocks: Blocks, site: Site, arrays: tuple[str, ...], size: int
) -> np.ndarray:
    one_row = replace(
        forward,
        call=forward.call.take(arrays, slice(1)),
        sizes=tuple((plate, 1) for plate in site.plates if plate == site.dims[0]),
    )
    given = {name: forward.call.arrays[name] for name in arrays}
    data = {name: x if is_rows(x) else np.asarray(x) for name, x in given.items()}
    unfactored = sum(
        x.size for p in blocks.parts if not isinstance(p, Kronecker) for x in jax.tree.leaves(p)
    )
    width = 8 * sum(x.size // size for x in data.values()) + unfactored
    count = int(np.clip(_NUMBERS_AT_ONCE // width, 1, min(size, 1024)))
    parts = []
    for start in range(0, size, count):
        rows = np.minimum(np.arange(start, start + count), size - 1)
        parts.append(_of_rows(one_row, blocks, site.name, {n: x[rows] for n, x in data.items()}))
    return np.concatenate(parts)[:size]


def _moments(
    gaussian: Gaussian,
    forward: Forward,
    site: Site,
    arrays: tuple[str, ...],
    rng_key: jax.Array,
    num_samples: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Exact for Kronecker factors and for a small Gaussian; else, or if asked, from draws.

    ``arrays`` are the arguments that hold the rows, if each row stands alone.
    """
    draw_key, forward_key = split(rng_key, 2)
    each = Mapped(_linear_logits, forward, (site.name,))

    def at(vectors: Any) -> Iterator[np.ndarray]:
        done = 0
        for span, found in each.by_chunks(vectors, forward_key):
            yield np.asarray(found)[done - span.start :]
            done = span.stop

    mean, held, size = next(at(gaussian.mean[None]))[0], gaussian.structure, gaussian.size
    is_factored = isinstance(held, Blocks) and any(isinstance(p, Kronecker) for p in held.parts)
    if num_samples is None and isinstance(held, Blocks) and is_factored and arrays:
        return mean, _by_rows(forward, held, site, arrays, len(mean)).reshape(mean.shape)
    if num_samples is None and size <= _EXACT_UP_TO:
        vectors: Any = gaussian.mean + held.color(size**0.5 * jnp.eye(size))
    else:
        vectors = Positions.drawn(gaussian, draw_key, num_samples or _DRAWS)
    total = sum(np.sum((x - mean) ** 2, axis=0, dtype=np.float64) for x in at(vectors))
    return mean, np.asarray(total / len(vectors), mean.dtype)


def probit_prediction(
    posterior: BasePosterior, inputs: Inputs, parts: list[MemberDraws], num_samples: int | None
) -> ProbitPrediction:
    """See `Posterior.predict`."""
    site, moments = inputs.site, []
    if site.family not in CATEGORICAL + BERNOULLI:
        raise ValueError(f"`probit` is for classes, which site {site.name!r} does not hold.")
    first = as_member(inputs.forward, parts[0].posterior, True).each_distribution((site.name,))
    what, copies = f"The moments of the logits of site {site.name!r}", 5 * len(parts)
    check_memory(copies * first.plan.num_bytes, what, "Pass fewer rows at a time.")
    arrays = row_arguments(posterior.target, inputs)
    for member, rng_key, count in parts:
        held = member.distribution
        if not isinstance(held, Gaussian):
            raise ValueError(f"`probit` needs a Gaussian posterior, got {member!r}.")
        forward = replace(inputs.forward, params=member.target.params, center=held.mean)
        moments.append(_moments(held, forward, site, arrays, rng_key, num_samples and count))
    means, variances = map(np.stack, zip(*moments, strict=True))
    return ProbitPrediction(means, variances, site, posterior.model)
