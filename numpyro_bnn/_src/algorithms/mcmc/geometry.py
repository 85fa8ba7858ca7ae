"""NUTS in coordinates that are learned from earlier draws of the same posterior."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from numpyro.infer.hmc import HMCState

from numpyro_bnn._src.algorithms.mcmc.hmc import HMCSampler
from numpyro_bnn._src.distributions import LowRank
from numpyro_bnn._src.model.derived.noncentered import Noncentered
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Position

_DRAWS = 400  # At most so many draws teach the coordinates.
_LEAST_STRETCH = 1.4  # A direction whose scale is off by less is left to the diagonal mass matrix.
_RIDGE = 1e-4  # Relative to the variances, which are about 1.


class State(NamedTuple):
    """A chain's position and energy in the model's own sites, beside NumPyro's state."""

    i: jax.Array
    z: Position
    potential_energy: jax.Array
    hmc: HMCState


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ReparameterizedNUTS:
    """A `Sampler` that moves one flat vector, which ``mass`` and then ``form`` make a position.

    Attributes:
        options: Those of NUTS, but for its target acceptance.
        target_accept_prob: That, which is traced, so that a higher one needs no compile.
        form: How the hierarchical sites are non-centred.
        mass: A fixed inverse mass matrix, on top of which warm-up adapts the usual one.
    """

    options: HMCSampler = field(metadata={"static": True})
    target_accept_prob: float
    form: Noncentered
    mass: LowRank | None = None

    @property
    def stats(self) -> tuple[str, ...]:
        return tuple(x if x in State._fields else f"hmc.{x}" for x in HMCSampler.stats)

    def _coordinates(self, target: Target, vector: jax.Array) -> Position:
        return target.layout.unravel(vector if self.mass is None else self.mass.color(vector))

    def _build(self, target: Target, rng_key: jax.Array, vector: Any, num_warmup: int) -> Any:
        @jax.jit  # NumPyro calls it several times, and it is then traced once.
        def energy(vector: jax.Array) -> jax.Array:
            return self.form.energy(target, self._coordinates(target, vector))

        return self.options.build(energy, rng_key, vector, num_warmup, self.target_accept_prob)

    def _state(self, target: Target, hmc: HMCState) -> State:
        position, _, log_det = self.form.centered(target, self._coordinates(target, hmc.z))
        return State(hmc.i, position, hmc.potential_energy + log_det, hmc)

    def init(self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int) -> State:
        z = self.options.warmed(target, rng_key, z, num_warmup)
        vector = target.layout.ravel(self.form.coordinates(target, z))
        vector = vector if self.mass is None else self.mass.whiten(vector)
        return self._state(target, self._build(target, rng_key, vector, num_warmup)[0])

    def step(self, target: Target, state: State, i: jax.Array, num_warmup: int) -> State:
        transition = self._build(target, state.hmc.rng_key, state.hmc.z, num_warmup)[1]
        return self._state(target, transition(state.hmc))

    def taught(self, target: Target, draws: np.ndarray, learns_mass: bool) -> "ReparameterizedNUTS":
        """The sampler whose coordinates suit some positions, which are by chain and draw."""
        draws = np.asarray(draws[:, :: -(-draws.shape[0] * draws.shape[1] // _DRAWS)])
        vectors, form = draws.reshape(-1, draws.shape[-1]), self.form
        if form.evidence:
            form = form.fitted_to(jax.device_get(_pulls(form, target, vectors)))
        if not learns_mass:
            return replace(self, form=form, mass=None)
        found = (np.reshape(x, draws.shape) for x in _with_gradients(form, target, vectors))
        return replace(self, form=form, mass=_inverse_mass(*found))


@compiled
def _pulls(form: Noncentered, target: Target, vectors: np.ndarray) -> Any:
    return jax.lax.map(lambda x: form.pulls(target, target.layout.unravel(x)), vectors)


@compiled
def _with_gradients(form: Noncentered, target: Target, vectors: np.ndarray) -> Any:
    def one(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = form.coordinates(target, target.layout.unravel(vector))
        gradient = jax.grad(form.energy, argnums=1)(target, own)
        return target.layout.ravel(own), target.layout.ravel(gradient)

    return jax.lax.map(one, vectors)


def _inverse_mass(values: np.ndarray, gradients: np.ndarray) -> LowRank | None:
    """The geometric mean of the draws' covariance and the inverse of their gradients'.

    For a Gaussian that is its covariance, once there are more draws than values. With fewer it is
    found in the span of the draws and gradients, and is diagonal across that.
    """
    x, g = (np.vstack(a - a.mean(1, keepdims=True), dtype=float) for a in (values, gradients))
    with np.errstate(all="ignore"):
        scale = np.sqrt(x.std(0) / g.std(0))
    if not np.all(np.isfinite(scale) & (scale > 0)):
        return None
    x, g = x / scale, g * scale
    basis = scipy.linalg.orth(np.vstack([x, g]).T)
    ridge = _RIDGE * np.eye(basis.shape[1])
    of_values, of_gradients = (np.cov(basis.T @ a.T) + ridge for a in (x, g))
    root = np.linalg.cholesky(of_gradients)
    squares, axes = np.linalg.eigh(root.T @ of_values @ root)
    factor = scipy.linalg.solve_triangular(root.T, axes * np.abs(squares) ** 0.25)
    axes, stretch, _ = np.linalg.svd(factor)
    kept = np.abs(np.log(stretch)) > np.log(_LEAST_STRETCH)
    return LowRank(*(jnp.asarray(a, float) for a in (scale, (basis @ axes).T[kept], stretch[kept])))
