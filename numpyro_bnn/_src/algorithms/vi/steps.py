"""How far a learning rule goes at each step."""

import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn._src.algorithms.vi.families import DiagonalGaussian, MeanField
from numpyro_bnn._src.algorithms.vi.families.diagonal import inverse_root
from numpyro_bnn._src.algorithms.vi.parts import (
    Clock,
    Estimate,
    Family,
    Q,
    Rates,
    Scalar,
    Step,
    View,
)
from numpyro_bnn._src.curvature import descent
from numpyro_bnn._src.model.dependence import is_network
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import Rate, check_decay, check_fraction, check_rate
from numpyro_bnn._src.types import Position, PyTree

#: A rate: a number, a function of the step's number, or None for the default.
Schedule = Rate | None

_HALVINGS = 20  # After this many halvings of a step that raises the loss, `Plain` skips it.
# `Plain`'s default rate under minibatches averages over half an epoch, but forgets the start
# within a sixtieth of the run. `SelfTuned` averages the curvature over that part of the run too.
_RUN_PARTS = 60
_LEAST_MEMORY = 10  # The least number of steps over which `SelfTuned` averages the curvature.
_BETA1 = 0.9  # The decay of IVON's momentum, as in the paper.
_EARLY = 0.3  # The fraction of a run in which the bound on the curvature may change quickly.
# A network's rate is raised until a step is this fraction of a layer's scale, times
# `learning_rate`, as a step of Adam is; but only up to the rate `_MOST_RAISED_RATE`.
_NETWORK_STEP, _MOST_RAISED_RATE = 0.01, 0.1
_LONGEST_STEP = 0.2  # No value moves by more than this fraction of its `descent.reach`.
# A large model averages its curvature over enough steps to keep the variance that the noise of
# minibatches gives it to about this.
_CURVATURE_NOISE = 0.2


def plain(learning_rate: Schedule) -> "Plain":
    """The step for an algorithm's ``learning_rate``, which any error names."""
    check_rate("learning_rate", learning_rate, optional=True)
    return Plain(learning_rate)


@dataclass(frozen=True)
class Plain(Step):
    """The step of the learning rule as it is written, at a rate that you choose.

    A step whose estimate is not finite is skipped. For a dense Gaussian, a mixture, or a mean field
    that is not conjugate, a step that would raise the loss by more than a nat is halved until it
    does not.

    Args:
        rate: A number, or a function of the step's number, as an optax schedule is. It applies to
            the energy summed over all the rows. The default, None, is the family's usual rate,
            lowered for minibatches, and averages the steps of the second half of the run.
            `DiagonalGaussian`, `FixedGaussian` and `Dropout` have no usual rate, and need one here.
        curvature_rate: The rate of a Gaussian's precision. The default, None, makes it ``rate``.
        momentum: The decay of a moving average of the gradient, which has Adam's correction for its
            start at zero. The default, 0, uses no average. `MeanField` takes none.
    """

    rate: Schedule = None
    _: KW_ONLY
    curvature_rate: Schedule = None
    momentum: float = 0.0

    def __post_init__(self) -> None:
        check_rate("rate", self.rate, optional=True)
        check_rate("curvature_rate", self.curvature_rate, optional=True)
        check_decay("momentum", self.momentum)

    def check(self, family: Family) -> None:
        name = type(family).__name__
        if self.rate is None and family.usual_rate is None:
            raise ValueError(f"{name} has no usual rate: give `steps.Plain` a `rate`.")
        if self.momentum and isinstance(family, MeanField):
            raise ValueError(f"{name} takes no `momentum`.")
        mixing = self.curvature_rate or self.rate
        if family.is_learned and isinstance(mixing, numbers.Real) and float(mixing) > 1:
            raise ValueError(
                f"The rate of {name} is the fraction of the way to go, and at most 1; got {mixing}."
            )

    def init(self, target: Target, q: Q, gradient: Callable[[], PyTree]) -> PyTree:
        return jax.tree.map(jnp.zeros_like, gradient()) if self.momentum else None

    def baseline(self, memory: PyTree) -> PyTree:
        return memory

    def _rates(self, family: Family, view: View, i: jax.Array, num_steps: jax.Array) -> Rates:
        rate, of_curvature = (x(i) if callable(x) else x for x in (self.rate, self.curvature_rate))
        per_epoch = view.target.batches_per_epoch
        if rate is None and family.usual_rate == 1 and per_epoch == 1:
            rate = 1.0
        elif rate is None:
            noisy = jnp.maximum(2 / per_epoch, _RUN_PARTS / num_steps)
            first = jnp.minimum(family.usual_rate, noisy)  # type: ignore[arg-type]
            rate = 1 / (1 / first + jnp.maximum(i - num_steps // 2, 0))
        if view.block is not None:
            rate = jnp.where(jnp.isnan(view.block.rate), rate, view.block.rate)
        return Rates(rate, rate if of_curvature is None else of_curvature)

    def __call__(
        self,
        family: Family,
        view: View,
        q: Q,
        estimate: Estimate,
        memory: PyTree,
        clock: Clock,
        loss: Callable[[Q], jax.Array],
    ) -> tuple[Q, PyTree, jax.Array]:
        (i, num_steps), running = clock, None
        rates = self._rates(family, view, i, num_steps)
        if self.momentum:
            running = optax.tree.update_moment(estimate.gradient, memory, self.momentum, 1)
            corrected = optax.tree.bias_correction(running, self.momentum, i + 1)
            estimate = estimate._replace(gradient=corrected)

        def move(fraction: Scalar) -> Q:
            return family.move(
                view, q, estimate, Rates(fraction * rates.mean, fraction * rates.curvature)
            )

        if family.backtracks:
            limit = estimate.loss + 1 + 1e-5 * jnp.abs(estimate.loss)

            def retry(carry: PyTree) -> PyTree:
                fraction, is_worse, _, count = carry
                moved = move(fraction := jnp.where(is_worse, fraction / 2, fraction))
                return fraction, ~(loss(moved) <= limit), moved, count + 1

            def is_open(carry: PyTree) -> jax.Array:
                return jnp.any(carry[1]) & (carry[3] < _HALVINGS)

            first = jnp.full_like(limit, 2), jnp.ones_like(limit, bool), q, 0
            _, is_worse, moved, _ = jax.lax.while_loop(is_open, retry, first)
            ok = ~jnp.all(is_worse)
        else:
            moved, ok = move(1.0), jnp.ones((), bool)
        for leaf in jax.tree.leaves(moved):
            ok &= jnp.isfinite(leaf).all()
        q, memory = optax.tree.where(ok, (moved, running), (q, memory))
        return q, memory, ok


class _Memory(NamedTuple):
    """What `SelfTuned` remembers.

    Attributes:
        momentum: The moving average of the gradient.
        average: The average of the means over the second half of the run, if the model is small.
        squared_norm: The moving average of a bound on the squared norm of the whitened Hessian.
        scales: Each site's scale.
        newton_squares: For a network, each site's moving mean square of a Newton step.
    """

    momentum: Position
    average: Position | None
    squared_norm: jax.Array
    scales: Position
    newton_squares: Position | None


@dataclass(frozen=True)
class SelfTuned(Step):
    """IVON's step for a `DiagonalGaussian`, with rates that need no tuning.

    Let H be the estimate of the curvature, S the precision, and x = (1 - beta2) (H / S - 1). Then S
    is multiplied by 1 + x + x^2 / 2, which keeps it positive, and the mean moves by a rate times
    the momentum over S. That rate is divided by a running bound on the curvature and the gradient's
    noise. A model of up to 20,000 latent values ends on the average of the second half of its run.

    Args:
        learning_rate: The longest step of the mean, in posterior standard deviations, by default 3.
            The rate warms up and then decays to zero. Lower it if the loss is erratic. A schedule,
            as optax makes one, replaces the warm-up and decay.
        beta2: The decay of the moving average of the curvature, between 0 and 1. The default, None,
            follows the length of the run, so that even a short run forgets its initial variances.

    References:
        Shen et al. (2024), "Variational Learning is Effective for Large Deep Networks",
        https://arxiv.org/abs/2402.17641.
    """

    learning_rate: Rate = 3.0
    beta2: float | None = None

    def __post_init__(self) -> None:
        check_rate("learning_rate", self.learning_rate)
        if self.beta2 is not None:
            check_fraction("beta2", self.beta2)

    def check(self, family: Family) -> None:
        if not isinstance(family, DiagonalGaussian) or family.square_root:
            raise ValueError("`steps.SelfTuned` moves a `DiagonalGaussian` with no square root.")

    def init(self, target: Target, q: Q, gradient: Callable[[], PyTree]) -> _Memory:
        mean, scales = q["loc"], target.step_scales()
        average = mean if DiagonalGaussian.is_small(target) else None
        scales = {name: scales[name] for name in mean}
        newton_squares = optax.tree.zeros_like(scales) if is_network(target) else None
        return _Memory(optax.tree.zeros_like(mean), average, jnp.zeros(()), scales, newton_squares)

    def baseline(self, memory: _Memory) -> Position:
        return memory.momentum

    def __call__(
        self,
        family: Family,
        view: View,
        q: Q,
        estimate: Estimate,
        memory: _Memory,
        clock: Clock,
        loss: Callable[[Q], jax.Array],
    ) -> tuple[Q, PyTree, jax.Array]:
        (i, num_steps), size, gradient = clock, view.target.layout.size, estimate.gradient
        innovation = jax.tree.map(
            lambda g, u, s: (g - u) * inverse_root(s), gradient, memory.momentum, q["precision"]
        )
        # This bounds the largest squared eigenvalue of the whitened Hessian, and holds the
        # minibatch noise too. Its root is what a rate must be small against.
        squared_norm = optax.tree.norm(innovation, squared=True) + jnp.maximum(
            estimate.response, size
        )
        ok = jnp.isfinite(squared_norm)
        squared_norm = jnp.where(ok, squared_norm, memory.squared_norm + size)
        rho = self._rho(i, num_steps)
        # Once settled the rate must not follow single batches, or it would weigh rows unevenly.
        is_early = i < _EARLY * num_steps
        smooth = memory.squared_norm + jnp.where(is_early, 0.1, rho) * (
            squared_norm - memory.squared_norm
        )
        bound = jnp.maximum(smooth, jnp.where(is_early, 0.5, 0.01) * squared_norm)
        rates, newton_squares = dict.fromkeys(gradient, jax.lax.rsqrt(bound)), memory.newton_squares
        if newton_squares is not None:
            newton_squares = dict(newton_squares)
            for name, old in newton_squares.items():
                new = jnp.mean((gradient[name] / q["precision"][name]) ** 2)
                new = jnp.where(ok, new, old)
                newton_squares[name] = old + jnp.maximum(0.01, 1 / (i + 1)) * (new - old)
                raised = (
                    _NETWORK_STEP
                    * descent.lengthening(view.target)
                    * memory.scales[name]
                    / jnp.sqrt(jnp.maximum(newton_squares[name], 0.1 * new))
                )
                rates[name] = jnp.maximum(rates[name], jnp.minimum(raised, _MOST_RAISED_RATE))
        rates = optax.tree.scale(descent.rate_at(self.learning_rate, i, num_steps) * ok, rates)
        if self.beta2 is None and memory.average is None:
            rho = jnp.minimum(rho, _CURVATURE_NOISE * size / smooth)

        def learn(precision: jax.Array, ratio: jax.Array) -> jax.Array:
            x = jnp.where(ok, jnp.clip(rho * (ratio - 1), -1, 1), 0.0)
            return precision * (1 + x + 0.5 * x**2)

        def move(
            mean: jax.Array,
            momentum: jax.Array,
            precision: jax.Array,
            scale: jax.Array,
            rate: jax.Array,
        ) -> jax.Array:
            limit = _LONGEST_STEP * descent.reach(mean, scale)
            newton = momentum / ((1 - _BETA1 ** (i + 1)) * precision)
            return mean - jnp.clip(rate * newton, -limit, limit)

        precision = jax.tree.map(learn, q["precision"], estimate.ratio)
        momentum = jax.tree.map(
            lambda u, g: jnp.where(ok, _BETA1 * u + (1 - _BETA1) * g, u), memory.momentum, gradient
        )
        mean = jax.tree.map(move, q["loc"], momentum, precision, memory.scales, rates)
        average = memory.average
        if average is not None:
            weight = 1 / jnp.maximum(i + 1 - num_steps // 2, 1)
            average = jax.tree.map(lambda a, m: a + weight * (m - a), average, mean)
            mean = optax.tree.where(i + 1 >= num_steps, average, mean)
        memory = _Memory(momentum, average, smooth, memory.scales, newton_squares)
        return {"loc": mean, "precision": precision}, memory, ok

    def _rho(self, i: jax.Array, num_steps: jax.Array) -> Scalar:
        """1 - beta2: first fast enough to forget the start, then an average over the rest."""
        if self.beta2 is not None:
            return 1 - self.beta2
        first = jnp.maximum(num_steps / _RUN_PARTS, _LEAST_MEMORY)
        return 1 / (first + jnp.maximum(i - num_steps / 2, 0) / 2)
