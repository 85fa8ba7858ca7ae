"""Setting scale parameters by the evidence, with the other latent sites integrated out.

The joint mode of a scale and the values under it is degenerate or far from the posterior's mass.
With w the inner sites, H their curvature and s the scales, this minimises the Laplace marginal

    F(s) = min_w U(w, s) + log det H(w, s) / 2,

neglecting how H changes with the minimising w.
"""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.curvature.matrices import with_rows
from numpyro_bnn._src.curvature.mode import Search, flatten, unflatten
from numpyro_bnn._src.curvature.precision import Precision, positive_root
from numpyro_bnn._src.curvature.structured import BlockPrecision, PrecisionBuilder
from numpyro_bnn._src.model.dependence import is_network
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import fold_in
from numpyro_bnn._src.types import Position

# How F's derivatives are computed.
_DENSE_UP_TO = 2000  # Inner values for which H is dense. It is factorised again in every round.
_EXACT_TRACE_UP_TO = 32  # Inner values for which a trace is taken along every coordinate.
_PROBES, _LARGE_PROBES = 16, 4  # Random probes of a trace. Each costs a product with H.
_EXACT_HESSIAN_UP_TO = 96  # Scales. Each costs a pass, so more get only an estimated diagonal.
_LEAST_CURVATURE = 0.1  # Gives an undetermined log scale a standard deviation of about 3.
_MAX_RESPONSE = 0.75  # The most of a scale's curvature that an approximate H may explain away.
_LEAST_REMAINDER = 0.01  # The least of it that an estimate from probes leaves, to stay positive.

# The search for the inner mode in each round, which starts close to it.
_INNER_STEPS_DIVISOR = 10  # It takes a tenth of the steps of the first search.
_INNER_LEARNING_RATE = 0.01

# The first phase is Rprop, which follows the gradient's sign alone, since the gradient's size runs
# from 1 to the number of rows. Its steps are in the unconstrained scales, which are usually logs.
_MAX_ROUNDS, _MAX_MINIBATCH_ROUNDS = 40, 13  # A round on minibatches has to run Adam.
_FIRST_STEP, _MAX_STEP = 0.4, 1.0
_GROWTH, _SHRINKAGE = 1.2, 0.4  # Factors on a step when the sign stays, and when it changes.
_SETTLED_STEP, _SETTLED_GRADIENT = 0.1, 0.02  # Below either, a scale is left to Newton's method.

# The second phase is Newton's method.
_NEWTON_STEPS = 4
_MAX_NEWTON_STEP = 0.3
_TOLERANCE = 0.03  # The distance from the minimum at which it stops, in standard deviations.
_FRESH_HESSIAN_UP_TO = 8  # Scales. A Hessian costs a pass for each, so more of them share one.


@dataclass(frozen=True)
class Marginal:
    """F to second order at its minimum. The scales are flattened in the order of their names.

    Attributes:
        point: The scales, and the inner sites' mode under them.
        root: The Cholesky factor of F's Hessian, or the root of its diagonal.
        coupling: The derivative of U's gradient in w with each scale, if it is known.
        offset: How many standard deviations the scales still are from the minimum, in RMS.
    """

    point: Position
    root: np.ndarray
    coupling: np.ndarray | None
    offset: float

    def variances(self, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        """The flat variances of the scales by site, given the names of all of them."""
        root, order = self.root, sorted(names)
        sizes = [len(flatten(self.point[name])) for name in order]
        variances = root**-2.0 if root.ndim == 1 else np.sum(np.linalg.inv(root) ** 2, axis=0)
        return dict(zip(order, np.split(variances, np.cumsum(sizes)[:-1]), strict=True))


@compiled
def _sensitivity(
    local: Local, scales: Position, probes: np.ndarray, direction: Position
) -> tuple[Position, Position, jax.Array, jax.Array]:
    """F's gradient, then the derivatives along ``direction`` of it, of U's in w and of H probes."""

    def parts(scales: Position) -> tuple[Position, jax.Array, jax.Array]:
        def objective(scales: Position, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            moved = replace(local, point=local.point | scales)
            products = jax.lax.map(jax.checkpoint(moved.product), probes)
            half_trace = 0.5 * jnp.vdot(probes, products)  # Has the gradient of log det H / 2.
            energy = local.target.over_rows(lambda b, _: local.target.energy(moved.at(vector), b))
            return energy + half_trace, products

        (of_scales, of_inner), products = jax.grad(objective, (0, 1), has_aux=True)(
            scales, local.vector
        )
        return of_scales, of_inner, products

    with jax.default_matmul_precision("highest"):
        (gradient, _, _), derivatives = jax.jvp(parts, (scales,), (direction,))
    return gradient, *derivatives


@dataclass(frozen=True)
class _Expansion:
    """F around one point."""

    local: Local
    scales: Position
    precision: Precision | BlockPrecision

    @property
    def signs(self) -> np.ndarray:
        """Rows e whose e e' sum to the identity, exactly or on average."""
        size = self.local.layout.size
        if size <= _EXACT_TRACE_UP_TO:
            return np.eye(size)
        count = _PROBES if size <= _DENSE_UP_TO else _LARGE_PROBES
        return np.random.default_rng(0).choice([-1.0, 1.0], (count, size)) / np.sqrt(count)

    def along(self, direction: np.ndarray) -> tuple[np.ndarray, ...]:
        probes = self.precision.color(self.signs).astype(self.local.vector.dtype)
        results = _sensitivity(self.local, self.scales, probes, unflatten(direction, self.scales))
        gradient, second, coupling, products = jax.device_get(results)
        return flatten(gradient), flatten(second), coupling, self.precision.whiten(products)

    def gradient(self) -> np.ndarray:
        return np.nan_to_num(self.along(0 * flatten(self.scales))[0])

    def projected_hessian(
        self, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The parts of F's Hessian along some directions, with a row for each direction.

        Returns:
            The derivative of F's gradient with w and H's inverse fixed; the derivative of U's
            gradient in w; and vectors whose inner products must be subtracted from the first.
        """
        _, second, coupling, products = map(
            np.stack, zip(*map(self.along, directions), strict=True)
        )
        if not self.precision.is_dense:
            lacking = np.sum(products * self.signs, axis=1) / np.sqrt(2)
            if isinstance(self.precision, BlockPrecision):
                # Factors only approximate H, so the mode's response may not take all that is left.
                response = self.precision.whiten(coupling)
                left = np.sum(second * directions, axis=1) - np.sum(lacking**2, axis=1)
                share = _MAX_RESPONSE * left / (np.sum(response**2, axis=1) + 1e-30)
                lacking = np.hstack([lacking, np.sqrt(np.clip(share, 0, 1))[:, None] * response])
            return second, coupling, lacking
        changes = products.reshape(len(directions), -1) / np.sqrt(2)
        return second, coupling, np.hstack([self.precision.whiten(coupling), changes])


def maximize_evidence(
    search: Search,
    rng_key: jax.Array,
    point: Position,
    names: tuple[str, ...],
    large: PrecisionBuilder | None = None,
    fixed: tuple[str, ...] = (),
) -> Marginal:
    """Minimises F over the named sites, from a point near a mode of the others.

    Args:
        search: The search that found ``point``, which sets the effort of each round.
        rng_key: Orders the minibatches.
        point: Where to start.
        names: The scales.
        large: Computes H if it is too large to be dense. By default it is then diagonal, which
            favours narrow priors.
        fixed: Sites that neither move nor are integrated out.
    """
    held = names + fixed
    layout = search.target.layout.select(set(point) - set(held))
    large = large or PrecisionBuilder("diag")
    build = PrecisionBuilder("dense") if layout.size <= _DENSE_UP_TO else large
    by_row = with_rows(search.target)
    # Where H is crudely approximated, a scale that `fit` has learned already is the better guess.
    is_close = build.structure == "dense" or (
        build.structure == "kron" and not is_network(search.target)
    )
    settled = () if is_close else search.target.start.values
    moves = flatten(
        {
            n: jax.tree.map(lambda x, n=n: np.full(x.shape, n not in settled), point[n])
            for n in names
        }
    )
    num_steps = math.ceil(search.num_steps / _INNER_STEPS_DIVISOR)
    inner = replace(search, num_steps=num_steps, learning_rate=_INNER_LEARNING_RATE)

    def expand(point: Position, step: np.ndarray | float, turn: int) -> _Expansion:
        scales = {name: point[name] for name in names}
        point = point | unflatten(flatten(scales) + step, scales)
        if not search.sees_all_rows:
            point = inner.descend(fold_in(rng_key, turn), point, held)[0]
        point = search.polish(point, held, num_steps // 2)
        local = Local(by_row, point, layout)
        return _Expansion(local, {n: point[n] for n in names}, build(local))

    expansion = expand(point, 0.0, 0)
    gradient = moves * expansion.gradient()
    lengths = np.full_like(gradient, _FIRST_STEP)
    rounds = _MAX_ROUNDS if search.sees_all_rows else _MAX_MINIBATCH_ROUNDS
    for turn in range(1, rounds if moves.any() else 0):
        expansion = expand(expansion.local.point, -lengths * np.sign(gradient), turn)
        previous, gradient = gradient, moves * expansion.gradient()
        factors = np.where(previous * gradient > 0, _GROWTH, _SHRINKAGE)
        lengths = np.minimum(lengths * factors, _MAX_STEP)
        if np.all((lengths < _SETTLED_STEP) | (np.abs(gradient) < _SETTLED_GRADIENT)):
            break

    outer, coupling = _hessian(expansion)
    for turn in range(_MAX_ROUNDS, _MAX_ROUNDS + _NEWTON_STEPS):
        if _offset(outer, gradient) < _TOLERANCE:
            break
        step = -outer.color(outer.whiten(gradient))
        step = moves * np.clip(step, -_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        trial = expand(expansion.local.point, step, turn)
        trial_gradient = moves * trial.gradient()
        if _offset(outer, trial_gradient) > _offset(outer, gradient):
            break
        expansion, gradient = trial, trial_gradient
        if len(gradient) <= _FRESH_HESSIAN_UP_TO:
            outer, coupling = _hessian(expansion)
    return Marginal(expansion.local.point, outer.root, coupling, _offset(outer, gradient))


def _offset(outer: Precision, gradient: np.ndarray) -> float:
    return float(np.sqrt(np.mean(outer.whiten(gradient) ** 2)))


def _hessian(expansion: _Expansion) -> tuple[Precision, np.ndarray | None]:
    """F's Hessian, and the coupling of `Marginal`."""
    size = len(flatten(expansion.scales))
    floor = np.full(size, _LEAST_CURVATURE)
    if size <= _EXACT_HESSIAN_UP_TO:
        second, coupling, lacking = expansion.projected_hessian(np.eye(size))
        hessian = (second + second.T) / 2 - lacking @ lacking.T
        is_dense = expansion.precision.is_dense
        return Precision(positive_root(hessian, floor)[0]), coupling if is_dense else None
    # For many scales, the curvature at fixed w, less the same share for all of them.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, size))
    second, _, lacking = expansion.projected_hessian(signs)
    share = np.clip(1 - np.sum(lacking**2) / np.sum(signs * second), _LEAST_REMAINDER, 1.0)
    return Precision(np.sqrt(np.maximum(share * np.mean(signs * second, axis=0), floor))), None
