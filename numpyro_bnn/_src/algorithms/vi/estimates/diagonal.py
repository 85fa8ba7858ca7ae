"""Estimates of a diagonal curvature."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn._src.algorithms.vi.families import DiagonalGaussian
from numpyro_bnn._src.algorithms.vi.families.diagonal import inverse_root
from numpyro_bnn._src.algorithms.vi.parts import Estimate, Estimator, Family, Q, Scalar, View
from numpyro_bnn._src.model.density import Term
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import LeftOut, mask_of, unwrap
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime.noise import normal_like, signs_like, subkey, subkeys
from numpyro_bnn._src.types import Kind, Position, PyTree

_AFFORDABLE = 1e6  # What a step of VOGN may cost: backward passes times points times values.
_MOST_PROBES = 8  # The backward passes with random signs, if one for each point costs more.


def _scale(q: Q) -> Position:
    return jax.tree.map(inverse_root, q["precision"])


def log_q(precision: Position, noise: Position) -> jax.Array:
    """The log density of the draw with this noise."""
    each = jax.tree.map(lambda s, e: jnp.log(s / (2 * math.pi)) - e**2, precision, noise)
    return optax.tree.sum(each) / 2


def probe_ratio(
    gradient: Position,
    scale: Position,
    noise: Position,
    change: Position | None,
    baseline: Position | None,
) -> tuple[Position, Position, Scalar]:
    """The gradient, ratio and response of `Probe`.

    ``change`` is half the difference of the gradients at two opposite draws, if there are two.
    """
    if change is not None:
        whitened = optax.tree.mul(scale, change)
        excess, response = optax.tree.sub(whitened, noise), optax.tree.norm(whitened, squared=True)
    else:
        gradient = jax.tree.map(lambda g, e, s: g - e / s, gradient, noise, scale)
        # Less the baseline, a steep slope no longer drowns what one draw says of the curvature.
        innovation = gradient if baseline is None else optax.tree.sub(gradient, baseline)
        excess, response = optax.tree.mul(innovation, scale), 0.0
    return gradient, jax.tree.map(lambda y, e: 1 + y * e, excess, noise), response


def _split(gradient: Position, params: Position) -> tuple[Position, Position]:
    return {n: x for n, x in gradient.items() if n not in params}, {n: gradient[n] for n in params}


@dataclass(frozen=True, kw_only=True)
class Probe(Estimator):
    """IVON's unbiased estimate of the curvature: the gradient at a draw, times the draw's noise.

    It serves `DiagonalGaussian`. The entropy's part of the estimate uses the squared noise, where
    the paper uses its mean of 1, which removes all the variance if the target is a diagonal
    Gaussian.

    Args:
        antithetic: Whether each step takes two opposite draws, which costs a second gradient and
            removes the noise of minibatches from the curvature. The default, None, does so for up
            to 20,000 latent values.

    References:
        Shen et al. (2024), "Variational Learning is Effective for Large Deep Networks",
        https://arxiv.org/abs/2402.17641.
    """

    antithetic: bool | None = None

    families = (DiagonalGaussian,)

    def __call__(
        self, family: DiagonalGaussian, view: View, q: Q, baseline: PyTree = None
    ) -> Estimate:
        mean, scale = q["loc"], _scale(q)
        noise = jax.lax.optimization_barrier(normal_like(view.rng_key, mean))  # It has many users.

        def evaluate(sign: Scalar) -> tuple[jax.Array, Position, Position]:
            z = jax.tree.map(lambda m, s, e: m + sign * s * e, mean, scale, noise)
            energy, gradient = jax.value_and_grad(view.energy)(view.params | z)
            return energy, *_split(gradient, view.params)

        if family.is_small(view.target) if self.antithetic is None else self.antithetic:
            both = jax.vmap(evaluate)(jnp.array([1.0, -1.0]))
            energy, gradient, params = jax.tree.map(lambda x: x.mean(axis=0), both)
            change = jax.tree.map(lambda g: (g[0] - g[1]) / 2, both[1])
        else:
            (energy, gradient, params), change = evaluate(1.0), None
        gradient, ratio, response = probe_ratio(gradient, scale, noise, change, baseline)
        return Estimate(energy + log_q(q["precision"], noise), gradient, ratio, params, response)


@dataclass(frozen=True)
class SquaredGradient(Estimator):
    """The square of a whole minibatch's gradient at the mean, as in RMSprop and Adam.

    It serves `DiagonalGaussian`. That square is not a curvature, so the result is a point estimate.
    """

    families = (DiagonalGaussian,)

    def kind(self, family: DiagonalGaussian) -> Kind:
        return "point"

    def __call__(
        self, family: DiagonalGaussian, view: View, q: Q, baseline: PyTree = None
    ) -> Estimate:
        energy, gradient = jax.value_and_grad(view.energy)(view.params | q["loc"])
        gradient, params = _split(gradient, view.params)
        ratio = jax.tree.map(lambda g, s: g**2 / s, gradient, q["precision"])
        return Estimate(energy, gradient, ratio, params)


@dataclass(frozen=True, kw_only=True)
class GaussNewton(Estimator):
    """The sum of each point's squared gradient, plus the prior's curvature, as in VOGN and OGN.

    It serves `DiagonalGaussian`. That sum is the empirical Fisher information, which is close to
    the Hessian only if the model fits well and there are many points. Where it is costly, it is
    estimated without bias by random signs.

    Args:
        delta: Whether to use the delta method, which evaluates at the mean instead of at a draw.
            The default is False. True gives OGN, which ends at a mode.

    References:
        Khan et al. (2018), "Fast and Scalable Bayesian Deep Learning by Weight-Perturbation in
        Adam", https://arxiv.org/abs/1806.04854.
    """

    delta: bool = False

    families = (DiagonalGaussian,)

    def bind(self, family: DiagonalGaussian, target: Target) -> Family:
        if not target.likelihood:
            raise ModelError(
                "VOGN and OGN take their curvature from the likelihood's points, and the model has "
                "no likelihood site. Name its factors in `likelihood`, or use `methods.ivon`."
            )
        shapes = jax.eval_shape(lambda t: _points(t, t.terms(t.init(jax.random.key(0)))), target)
        for name, points in shapes.items():
            site = target.structure.by_name[name]
            has_rows = site.kind == "factor" or site.shape[:1] == (target.num_observations,)
            if has_rows and points.size == 1 < target.num_observations:
                raise ModelError(
                    f"The density of site {name!r} is one number, but VOGN and OGN square each "
                    "row's gradient. Give it a value for each row, or use `methods.ivon`."
                )
        return family.bind(target)

    def kind(self, family: DiagonalGaussian) -> Kind:
        return "laplace" if self.delta else "variational"

    def measure(self, family: DiagonalGaussian, view: View, q: Q) -> dict[str, Any]:
        if not self.delta:
            return {"empirical_fisher": True}
        whitened = optax.tree.mul(jax.grad(view.energy)(q["loc"]), _scale(q))
        whitened = {name: x for name, x in whitened.items() if name not in view.target.start.values}
        offset = optax.tree.norm(whitened) / math.sqrt(view.target.layout.size)
        return {"empirical_fisher": True, "mode_offset": offset}

    def __call__(
        self, family: DiagonalGaussian, view: View, q: Q, baseline: PyTree = None
    ) -> Estimate:
        target, z, scale = view.target, q["loc"], _scale(q)
        probe_key, sign_key = subkeys(subkey(view.rng_key, target.layout.size), 2)
        if self.delta:
            first = SquaredGradient()(family, view, q)
        else:  # The same draw as the gradient's, so that they share a forward pass.
            first, noise = Probe()(family, view, q), normal_like(view.rng_key, z)
            z = jax.tree.map(lambda m, s, e: m + s * e, z, scale, noise)

        def points(z: Position) -> jax.Array:
            each = _points(target, target.terms(view.params | z, view.batch))
            return jnp.concatenate([jnp.ravel(x) for x in each.values()])

        values, pull = jax.vjp(points, z)
        count = int(max(_AFFORDABLE / (len(values) * target.layout.size), 1))
        if count >= len(values):
            probes = jnp.eye(len(values))
        else:
            count = min(count, _MOST_PROBES)
            probes = jax.random.rademacher(probe_key, (count, len(values)), float) / count**0.5
        squares = jax.tree.map(lambda g: jnp.sum(g**2, axis=0), jax.vmap(pull)(probes)[0])

        # A secant, unlike a second derivative, sees the kink of a Laplace prior.
        offset = optax.tree.mul(scale, signs_like(sign_key, z))
        ends = jax.tree.map(lambda x, d: jnp.stack([x + d, x - d]), z, offset)
        slopes = jax.vmap(jax.grad(lambda z: target.prior_energy(view.params | z, view.batch)))(
            ends
        )
        ratio = jax.tree.map(
            lambda h, s, g, d: jnp.nan_to_num(h * s**2 + (g[0] - g[1]) * d / 2, nan=1.0),
            squares, scale, slopes, offset,
        )  # fmt: skip
        return first._replace(ratio=ratio)


def _points(target: Target, terms: dict[str, Term]) -> dict[str, jax.Array]:
    """Each point's log-likelihood, weighted so that its squared gradient has the point's weight."""
    found = {}
    for name in target.likelihood:
        term = terms[name]
        if target.structure.by_name[name].event_dim == jnp.ndim(term.value):  # One event of rows.
            own, mask = mask_of(term.fn, left_out=False), mask_of(term.fn)
            fn = unwrap(term.fn).mask(True if own is None else own)
            term = term._replace(fn=fn if mask is None else LeftOut(fn, mask))
        found[name] = jnp.sqrt(target.power(name) * term.weight) * term.log_prob()
    return found
