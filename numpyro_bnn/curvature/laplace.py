"""The Laplace approximation and the MAP estimate, from a point that Adam has reached."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy.linalg

from numpyro_bnn.core.approximation import Approximation
from numpyro_bnn.core.dependence import prior_scale_sites
from numpyro_bnn.core.options import check_choice
from numpyro_bnn.core.sites import ModelError
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Position
from numpyro_bnn.curvature import matrices
from numpyro_bnn.curvature.evidence import Marginal, maximize_evidence
from numpyro_bnn.curvature.local import Local
from numpyro_bnn.curvature.mode import Search, flatten
from numpyro_bnn.curvature.precision import Precision, StructureName, precision_at
from numpyro_bnn.linalg import Dense, Diagonal, Gaussian

_DENSE_BY_DEFAULT = 5000


def check_structure(structure: str | None) -> None:
    """Checks the option of that name."""
    check_choice("structure", structure, ("dense", "diag", None))


def choose_structure(target: Target, structure: StructureName | None) -> StructureName:
    """The structure asked for, if it fits in memory, or by default one that suits the size."""
    size = target.layout.size
    if structure == "dense":
        matrices.check_dense_fits(size)
    return structure or ("dense" if size <= _DENSE_BY_DEFAULT else "diag")


def map_estimate(
    search: Search, rng_key: jax.Array, point: Position, held: tuple[str, ...]
) -> tuple[Position, dict[str, Any]]:
    """The mode in the model's own coordinates, with the ``held`` scales set by the evidence."""
    details: dict[str, Any] = {"evidence_sites": held}
    if held:
        marginal = maximize_evidence(replace(search, jacobian=True), rng_key, point, held)
        point, details["evidence_offset"] = marginal.point, marginal.offset
    return search.polish(point, held, search.num_steps // 4), details


def laplace(
    search: Search, rng_key: jax.Array, point: Position, structure: StructureName
) -> Approximation:
    """The Gauss-Newton Laplace approximation around the mode near ``point``."""
    by_row = matrices.with_rows(search.target)
    names = _evidence_sites(search.target)
    details: dict[str, Any] = {"evidence_sites": names}
    marginal = None
    if names:
        marginal = maximize_evidence(search, rng_key, point, names)
        point, details["evidence_offset"] = marginal.point, marginal.offset
    point = search.polish(point, names, search.num_steps // 4)
    local = Local(by_row, point, by_row.layout.select(set(point) - set(names)))
    local, precision, energy, decrement = _newton(search, local, structure)
    details["mode_offset"] = float(np.sqrt(decrement / max(precision.effective_size, 1)))
    details["repaired"] = precision.repaired

    target = search.target.with_params(local.point)
    root = precision.root if marginal is None else _joint_root(local, precision, marginal, names)
    mean = target.layout.ravel(local.point)
    held = (
        Dense(root.astype(mean.dtype)) if root.ndim == 2 else Diagonal((root**2).astype(mean.dtype))
    )
    log_det = 2 * np.sum(np.log(np.diag(root) if root.ndim == 2 else root))
    log_evidence = float(-energy + 0.5 * (len(root) * np.log(2 * np.pi) - log_det))
    gaussian = jax.device_put(Gaussian(mean, held))
    return Approximation(
        target, gaussian, f"laplace ({structure})", "laplace", details, log_evidence
    )


def _evidence_sites(target: Target) -> tuple[str, ...]:
    """Prior scales and, if that leaves a site to integrate out, every other positive site."""
    parents = prior_scale_sites(target)
    sites = [target.structure.by_name[n] for n in target.structure.names("latent", "param")]
    both = tuple(s.name for s in sites if s.support == "positive" or s.name in parents)
    return both if set(target.layout.names) - set(both) else parents


def _newton(
    search: Search, local: Local, structure: StructureName
) -> tuple[Local, Precision, float, float]:
    """Takes Newton steps while they help, which lands a quadratic energy on its exact minimum.

    Returns the place, and its precision, energy and Newton decrement.
    """

    def evaluate(local: Local) -> tuple[float, np.ndarray]:
        energy, gradient = search.evaluate(local.point)
        return energy, flatten([gradient[name] for name in local.layout.names])

    energy, gradient = evaluate(local)
    if not (np.isfinite(energy) and np.isfinite(gradient).all()):
        raise ModelError(
            "The search for a mode ended where the density or its gradient is not finite. Lower "
            "`learning_rate`, standardise the inputs, or use a sampler."
        )
    is_small = local.layout.size <= 256
    turns = min(20 if is_small else 1, search.num_steps // 100)
    for turn in range(turns + 1):
        precision = precision_at(local, structure)
        decrement = float(np.sum(precision.whiten(gradient) ** 2))
        if turn == turns or decrement < 1e-8:
            break
        step = -precision.color(precision.whiten(gradient))
        for length in (1.0, 0.5, 0.25, 0.1) if is_small else (1.0,):
            vector = np.asarray(local.vector)
            trial = replace(local, point=local.at((vector + length * step).astype(vector.dtype)))
            new_energy, new_gradient = evaluate(trial)
            closer = np.sum(precision.whiten(new_gradient) ** 2) < 0.9 * decrement
            if closer and new_energy <= energy + 1e-6 * abs(energy) + 1e-4:  # Within rounding.
                local, energy, gradient = trial, new_energy, new_gradient
                break
        else:
            break
    return local, precision, energy, decrement


def _joint_root(
    local: Local, inner: Precision, marginal: Marginal, names: tuple[str, ...]
) -> np.ndarray:
    """The root of the precision of all the latent sites, in the target's order.

    The scales have the marginal's Gaussian. Given them, the inner sites have their own, whose mean
    follows the scales to first order if the coupling is known.
    """
    layout = local.target.layout
    sizes = {name: len(flatten(local.point[name])) for name in sorted(names)}
    latent = np.concatenate([np.full(size, name in layout.names) for name, size in sizes.items()])
    places = [layout.indices([name]) for name in sizes]
    order = np.argsort(np.concatenate([layout.indices(local.layout.names), *places]))
    if not latent.any():
        return inner.root
    if marginal.root.ndim == 1:
        outer = marginal.root[latent]
    else:
        outer = np.linalg.cholesky((marginal.root @ marginal.root.T)[np.ix_(latent, latent)])
    if inner.root.ndim == 1:
        own = outer if outer.ndim == 1 else 1 / np.linalg.norm(np.linalg.inv(outer), axis=0)
        return np.concatenate([inner.root, own])[order]
    root = scipy.linalg.block_diag(inner.root, np.diag(outer) if outer.ndim == 1 else outer)
    if marginal.coupling is not None:
        root[len(inner.root) :, : len(inner.root)] = inner.whiten(marginal.coupling[latent])
    return scipy.linalg.cholesky(root[order] @ root[order].T, lower=True, check_finite=False)
