"""From a curvature to a precision that is positive definite."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
import scipy.linalg

from numpyro_bnn._src.curvature import matrices
from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.distributions import Dense, Diagonal
from numpyro_bnn._src.model.errors import ModelError

# A direction with no curvature gets a standard deviation of this many of its site's step scales.
FLAT_WIDTH = 100.0
_EXACT_TRACE_UP_TO, _PROBES = 64, 32  # Above so many values, a trace comes from random probes.


@dataclass(frozen=True)
class Precision:
    """A precision L L' on the host.

    Attributes:
        root: L: lower triangular, or a vector for a diagonal.
        effective_size: How many directions the data determines.
        repaired: Whether negative or zero curvature had to be raised.
    """

    root: np.ndarray
    effective_size: float = 0.0
    repaired: bool = False

    @property
    def is_dense(self) -> bool:
        """Whether it holds every correlation."""
        return self.root.ndim == 2

    @property
    def log_det(self) -> float:
        """That of the precision."""
        return 2 * float(np.sum(np.log(np.diag(self.root) if self.is_dense else self.root)))

    @property
    def structure(self) -> Dense | Diagonal:
        """The same, for a `Gaussian`."""
        dtype = jnp.result_type(float)
        if self.is_dense:
            return Dense(self.root.astype(dtype))
        return Diagonal((self.root**2).astype(dtype))

    def whiten(self, gradients: np.ndarray) -> np.ndarray:
        """inv(L) times each vector on the last axis."""
        if not self.is_dense:
            return gradients / self.root
        return scipy.linalg.solve_triangular(
            self.root, gradients.T, lower=True, check_finite=False
        ).T

    def color(self, noise: np.ndarray) -> np.ndarray:
        """inv(L') times each vector on the last axis."""
        if not self.is_dense:
            return noise / self.root
        return scipy.linalg.solve_triangular(
            self.root, noise.T, lower=True, trans="T", check_finite=False
        ).T


def precision_at(local: Local, structure: Literal["dense", "diag"]) -> Precision:
    """The precision of the Laplace approximation at a point."""
    observed = matrices.observed_dense if structure == "dense" else matrices.observed_diagonal
    return precision_from(local, observed(local))


def precision_from(local: Local, observed: np.ndarray) -> Precision:
    """The same, given J'J or its diagonal."""
    rest = (matrices.rest_dense if observed.ndim == 2 else matrices.rest_diagonal)(local)
    finite = np.isfinite(observed + rest)
    if not finite.all():
        raise not_finite_error(
            next(n for n, part in local.layout.slices.items() if not finite[part].all())
        )
    floor = flat_floor(local)
    if observed.ndim == 1:
        total = observed + np.maximum(rest, 0)
        total = np.where(observed + rest > 0, observed + rest, np.where(total > 0, total, floor))
        return Precision(
            np.sqrt(total), float(np.sum(observed / total)), bool(np.any(observed + rest <= 0))
        )
    root, repaired = positive_root(observed + rest, floor)
    # tr(inv(H) J'J), from a few probes when the matrix is large.
    size = len(root)
    signs = (
        np.eye(size)
        if size <= _EXACT_TRACE_UP_TO
        else np.random.default_rng(0).choice([-1, 1], (_PROBES, size)) / _PROBES**0.5
    )
    probes = Precision(root).color(signs)
    return Precision(root, float(np.sum(probes @ observed * probes)), repaired)


def positive_root(matrix: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, bool]:
    """A Cholesky factor, and whether the matrix had to be made positive definite for it.

    Negative eigenvalues change sign, and the diagonal ``floor`` is added for those that are zero.
    """
    try:
        return scipy.linalg.cholesky(matrix, lower=True, check_finite=False), False
    except np.linalg.LinAlgError:
        units = np.sqrt(np.abs(np.diag(matrix)) + floor)
        values, vectors = np.linalg.eigh(matrix / np.outer(units, units))
        mended = (vectors * (np.abs(values) + 1e-10)) @ vectors.T * np.outer(units, units)
        return scipy.linalg.cholesky(mended + np.diag(floor), lower=True), True


def not_finite_error(name: str) -> ModelError:
    """The refusal of a site whose curvature is NaN or infinite."""
    return ModelError(
        f"The curvature of site {name!r} is not finite at the mode found. Standardise the "
        "inputs, or use a sampler if the mode lies on the edge of the site's support."
    )


def flat_floor(local: Local) -> np.ndarray:
    """The precision of each value that has no curvature."""
    scales = local.target.step_scales()
    floor = np.empty(local.layout.size)
    for name, part in local.layout.slices.items():
        floor[part] = (FLAT_WIDTH * float(scales[name])) ** -2
    return floor
