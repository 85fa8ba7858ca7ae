"""The centre and the precision of a Laplace approximation."""

from dataclasses import replace

import numpy as np
import scipy.linalg

from numpyro_bnn._src.curvature.evidence import Marginal
from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.curvature.mode import Search, flatten
from numpyro_bnn._src.curvature.precision import Precision
from numpyro_bnn._src.curvature.structured import BlockPrecision, PrecisionBuilder
from numpyro_bnn._src.distributions import Blocks, Kronecker
from numpyro_bnn._src.distributions.structures import Structure
from numpyro_bnn._src.model.errors import ModelError

# Each Newton step needs a new precision, so a model of more values takes at most one.
_FEW_VALUES, _MAX_NEWTON_STEPS = 256, 20
_ADAM_STEPS_A_NEWTON_STEP = 100  # So a fit with no search stays at its `start`.
_STEP_LENGTHS = (1.0, 0.5, 0.25, 0.1)  # The line search of a small model.
# The Newton decrement is the squared distance from the mode, in standard deviations.
_CONVERGED_DECREMENT = 1e-8
_REQUIRED_DECREASE = 0.9  # A step is kept only if it shrinks the decrement by this factor.


def newton(
    search: Search, local: Local, build: PrecisionBuilder
) -> tuple[Local, Precision | BlockPrecision, float, np.ndarray]:
    """Takes Newton steps while they help, which lands a quadratic energy on its exact minimum.

    Returns the curvature, the precision and the energy at the end, and the step that would come
    next, in standard deviations.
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
    is_small = local.layout.size <= _FEW_VALUES
    turns = min(_MAX_NEWTON_STEPS if is_small else 1, search.num_steps // _ADAM_STEPS_A_NEWTON_STEP)
    turns *= search.target.training is None  # Else this energy is not the one that was minimised.
    for turn in range(turns + 1):
        precision = build(local)
        offsets = precision.whiten(gradient)
        decrement = float(np.sum(offsets**2))
        if turn == turns or decrement < _CONVERGED_DECREMENT:
            break
        step = -precision.color(offsets)
        for length in _STEP_LENGTHS if is_small else (1.0,):
            vector = np.asarray(local.vector)
            trial = replace(local, point=local.at((vector + length * step).astype(vector.dtype)))
            new_energy, new_gradient = evaluate(trial)
            closer = np.sum(precision.whiten(new_gradient) ** 2) < _REQUIRED_DECREASE * decrement
            if closer and new_energy <= energy + 1e-6 * abs(energy) + 1e-4:  # Within rounding.
                local, energy, gradient = trial, new_energy, new_gradient
                break
        else:
            break
    return local, precision, energy, offsets


def joint_structure(
    local: Local,
    inner: Precision | BlockPrecision,
    marginal: Marginal | None,
    names: tuple[str, ...],
) -> tuple[Structure, float]:
    """The structure over all the latent sites, and the log determinant of its precision.

    The scales have the marginal's Gaussian. Given them, the inner sites have their own, whose mean
    follows the scales to first order if the coupling is known.
    """
    layout = local.target.layout
    scales = tuple(name for name in sorted(names) if name in layout.names)
    outer = coupling = None
    if marginal is not None and scales:
        sizes = {name: len(flatten(local.point[name])) for name in sorted(names)}
        latent = np.concatenate([np.full(size, name in scales) for name, size in sizes.items()])
        root = marginal.root
        outer = Precision(
            root[latent]
            if root.ndim == 1
            else np.linalg.cholesky((root @ root.T)[np.ix_(latent, latent)])
        )
        coupling = None if marginal.coupling is None else marginal.coupling[latent]
    if isinstance(inner, BlockPrecision):
        parts, sites = inner.blocks.parts, inner.blocks.sites
        if outer is not None:
            parts, sites = (*parts, outer.structure), (*sites, scales)
        blocks = Blocks(parts, sites, layout)
        log_det = inner.log_det + (outer.log_det if outer else 0)
    else:
        if outer is not None:
            places = [layout.indices(local.layout.names), *(layout.indices([n]) for n in scales)]
            inner = _merged(inner, outer, coupling, np.argsort(np.concatenate(places)))
        varied = layout.select(local.layout.names + scales).names
        blocks, log_det = Blocks((inner.structure,), (varied,), layout), inner.log_det
    is_plain = blocks.sites == (layout.names,) and not isinstance(blocks.parts[0], Kronecker)
    return blocks.parts[0] if is_plain else blocks, log_det


def _merged(
    inner: Precision, outer: Precision, coupling: np.ndarray | None, order: np.ndarray
) -> Precision:
    """One precision of the inner sites and then the scales, with its values put in ``order``."""
    if not inner.is_dense:
        own = outer.root
        own = 1 / np.linalg.norm(np.linalg.inv(own), axis=0) if outer.is_dense else own
        return Precision(np.concatenate([inner.root, own])[order])
    size = len(inner.root)
    root = scipy.linalg.block_diag(
        inner.root, outer.root if outer.is_dense else np.diag(outer.root)
    )
    if coupling is not None:
        root[size:, :size] = inner.whiten(coupling)
    return Precision(scipy.linalg.cholesky(root[order] @ root[order].T, True, check_finite=False))
