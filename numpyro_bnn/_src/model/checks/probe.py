"""Checks that need one run of the model, and the search for a start where it is finite."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import BernoulliLogits, CategoricalLogits, IntervalCensoredDistribution

from numpyro_bnn._src.jaxpr.queries import only_feeds_products
from numpyro_bnn._src.model.base import BaseTarget
from numpyro_bnn._src.model.checks.data import first_row, non_finite_error
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import mask_of, unwrap
from numpyro_bnn._src.model.processes.health import fatal_error
from numpyro_bnn._src.model.processes.messages import Processes
from numpyro_bnn._src.model.processes.mixing import mixed
from numpyro_bnn._src.model.programs import once
from numpyro_bnn._src.model.sites import inspect_call
from numpyro_bnn._src.runtime.compiled import compiled, compiled_for_one_run
from numpyro_bnn._src.types import Batch, Position

T = TypeVar("T", bound=BaseTarget)

_DISPERSIONS = (1.0, 0.1, 1e-2, 1e-4)
_SHIFTS_TRIED = 60
_MAX_ROWS = 2048  # At once, if minibatches suggest that all the rows might not fit in memory.
_COSTLY = 2e9  # Rows times values, above which a pass over all the rows is worth avoiding.
_BY_LOGITS = BernoulliLogits, CategoricalLogits


@compiled_for_one_run
def _log_probs(
    target: BaseTarget, position: Position, batch: Batch, rng_key: jax.Array
) -> dict[str, Any]:
    """For each site: its log density by element, and which observed elements it cannot take."""
    results = {}
    if target.batching and batch is not None:
        position = target.batching.localize(position, batch)
    for name, term in target.terms(position, batch, rng_key).items():
        outside = jnp.zeros((), bool)
        site = target.structure.by_name[name]
        if site.kind == "observed" and not site.process:  # An exact GP takes NaN under a mask.
            mask = mask_of(term.fn)
            inside = unwrap(term.fn).support(term.value)  # It may be a Python bool.
            outside = jnp.logical_not(inside) & (True if mask is None else mask)
            if site.family is IntervalCensoredDistribution:  # An interval may have no end.
                outside &= ~jnp.isinf(term.value)
        results[name] = term.log_prob(), outside
    return results


@compiled
def _has_finite_gradient(target: BaseTarget, position: Position) -> jax.Array:
    gradient = target.over_rows(lambda batch, _: jax.grad(target.energy)(position, batch))
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient)]))


@compiled
def _mixed(target: BaseTarget, position: Position, batch: Batch) -> jax.Array:
    if target.batching and batch is not None:
        position = target.batching.localize(position, batch)

    def log_probs(processes: Processes) -> list[jax.Array]:
        return [x.log_prob() for x in target.terms_under(position, batch, None, processes).values()]

    rows = _MAX_ROWS if batch else target.num_observations
    return mixed(log_probs, target.structure.processes("has_residuals"), 4 * rows, may_add=True)


@compiled
def _has_outside(target: BaseTarget, position: Position, batch: Batch) -> jax.Array:
    """The compiler drops the network from this, unless a support depends on it."""
    found = _log_probs(target, position, batch, jax.random.key(0)).values()
    return jnp.array([outside.any() for _, outside in found]).any()


def _batches(target: BaseTarget, position: Position, has_gaps: bool) -> list[tuple[int, Any]]:
    """Those to run the model on, each with its first row. A large network runs on few."""
    if target.batching is None:
        return [(0, None)]
    if target.is_large:
        first, *rest = target.batching.sweep(target.batching.batch_size)
        return [first, *(x for x in rest if has_gaps or _has_outside(target, position, x[1]))]
    first, *rest = target.batching.sweep(_MAX_ROWS)
    is_costly = target.layout.size * target.num_observations > _COSTLY
    is_plain = partial(_is_plain_classifier, target)
    if is_costly and not has_gaps and once(target.call, target.structure, "classifier", is_plain):
        return [first]
    return [first, *rest]


def _is_plain_classifier(target: BaseTarget) -> bool:
    """Whether finite inputs go straight into a matrix product, and give logits for sound labels.

    The checks on the host have then seen all that could be wrong with a row.
    """
    inspection, sites = inspect_call(target.call), target.structure.sites
    labels = [site for site in sites if site.kind in ("observed", "factor")]
    if not all(site.source and site.integers and site.family in _BY_LOGITS for site in labels):
        return False
    inputs = target.call.data.keys() - {site.source for site in labels}
    variables = [inspection.variables.get(name) for name in inputs]
    return all(only_feeds_products(inspection.jaxpr, variable) for variable in variables)


def settle_start(target: T, doubtful: dict[str, np.ndarray]) -> T:
    """Returns the target with starting values at which its density is finite.

    Args:
        target: The target to check.
        doubtful: Arguments that have non-finite entries, by name.
    """
    rng_key, rng = jax.random.key(0), np.random.default_rng(0)
    errors = []
    for attempt in range(len(_DISPERSIONS) + _SHIFTS_TRIED):
        radius = max(attempt - len(_DISPERSIONS) + 1, 0) / 4
        target = target.with_start(
            dispersion=np.float32(_DISPERSIONS[min(attempt, len(_DISPERSIONS) - 1)]),
            shifts={name: np.float32(rng.uniform(-radius, radius)) for name in target.start.shifts},
        )
        position = target.init(rng_key)
        for start, batch in _batches(target, position, bool(doubtful)):
            results = jax.device_get(_log_probs(target, position, batch, rng_key))
            if error := _failure(target, results, start, doubtful):
                errors.append(error)
                break
        else:
            break
    else:
        has_processes = target.structure.processes() and not doubtful
        fatal = fatal_error(target.call, target.params | position) if has_processes else None
        raise fatal or errors[0]
    if doubtful and not _has_finite_gradient(target, target.params | position):
        raise non_finite_error(*next(iter(doubtful.items())))
    if target.structure.enumerated and not _has_finite_gradient(target, target.params | position):
        raise ModelError(
            f"With the sites {list(target.structure.enumerated)} summed out, the density has no "
            "finite gradient. If a class sets a parameter to the end of its range, such as a mean "
            "of 0, add a small number like 1e-6 to it."
        )
    again = jax.device_get(_log_probs(target, position, batch, jax.random.key(1)))
    for name, (log_prob, _) in results.items():
        if not target.is_random and not np.allclose(log_prob, again[name][0], rtol=1e-5, atol=1e-6):
            raise ModelError(
                f"The density of site {name!r} is random even when every latent site is fixed, as "
                "with a blocked site, subsampling inside `scan`, `scope` around it, or a mask that "
                "depends on an enumerated site. Take that out of the model."
            )
    if sparse := target.structure.processes("has_residuals"):
        for site, is_mixed in zip(sparse, _mixed(target, position, batch), strict=True):
            if is_mixed:
                raise ModelError(
                    f"A term of the model reads several rows of the sparse GP {site.name!r}, whose "
                    "residuals are right only one row at a time. Use `gp.latent` or `gp.hsgp`."
                )
    return target


def _failure(
    target: BaseTarget, results: dict[str, Any], start: int, doubtful: dict[str, np.ndarray]
) -> Exception | None:
    for site in target.structure.sites:
        if site.name not in results:
            continue
        log_prob, outside = results[site.name]
        if not outside.any() and np.isfinite(log_prob).all():
            continue
        row = start + first_row(outside if outside.any() else ~np.isfinite(log_prob))
        for name, array in doubtful.items():
            if row < len(array) and not np.isfinite(np.asarray(array[row : row + 1])).all():
                return non_finite_error(name, array, row)
        if doubtful:
            return non_finite_error(*next(iter(doubtful.items())))
        if outside.any():
            source = f" (`{site.source}`)" if site.source else ""
            return ValueError(
                f"The value observed at site {site.name!r}{source} is outside the support of its "
                f"distribution in row {row}. Correct the data, or choose another distribution."
            )
        return ModelError(
            f"The log density of site {site.name!r} is not finite (first in row {row}) at any "
            "starting value tried. Check its parameters, standardise the inputs, or give latent "
            "sites a start with `infer={'init': value}`."
        )
    return None
