"""The step of noisy EK-FAC (Bae et al., 2018), with rates that need no tuning.

In a layer's eigenbasis the precision is a running mean of the Fisher information plus the prior's
precision, and the mean takes a Newton step with momentum. Whatever needs a further rotation of the
whole layer is done only now and then: the prior is expanded to second order between those steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn._src.algorithms.vi.estimates.kronecker import LayerEstimate, as_normal, rest_energy
from numpyro_bnn._src.algorithms.vi.families.kronecker import KroneckerGaussian, Matrices
from numpyro_bnn._src.algorithms.vi.parts import Estimate, Step, View
from numpyro_bnn._src.algorithms.vi.steps import SelfTuned
from numpyro_bnn._src.curvature import descent
from numpyro_bnn._src.curvature.precision import FLAT_WIDTH
from numpyro_bnn._src.model.start import prior_scale
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime.noise import normal_like, subkey
from numpyro_bnn._src.types import Position

T = TypeVar("T")

PERIOD = 20  # Steps between two expansions of the prior.
_COVARIANCE_PERIOD = 5
_BASES = 8  # About how often the bases are found again, once the run is under way.
_MOMENTUM = 0.9
# A network's Fisher information misses the rows that it gets confidently wrong, whose gradients
# would throw it far. So its step counts the prior more: by these times 1/T, and the root of N/B.
_COLD_DAMPING, _BATCH_DAMPING = 3.0, 0.25
_RATE, _NETWORK_RATE = 0.1, 0.2  # The most of a Newton step that is taken. A network has far to go.
_RATE_BY_BATCH = 0.5  # Times the root of B/N: noisier gradients need shorter steps.
_LEAST_RATE = 0.01  # The trust region leaves this much, so that a distant optimum is reached.
# A draw of a network may give one row a tiny variance, and so a gradient that is millions of times
# the usual one. No batch's gradient counts for more than this many times the recent ones' size.
_LONGEST_GRADIENT, _GRADIENT_MEMORY = 10.0, 50
_TRUST = 0.01  # The most that a step changes the predictions: a squared Fisher distance a row.


class Memory(NamedTuple):
    """What the step keeps. The matrices of a layer's shape are in its eigenbasis.

    Attributes:
        others: The memory of the step that moves the sites in no layer.
        fisher: The observed sites' curvature.
        prior: The curvature of the prior, as far as it is diagonal in the sites.
        remainder: Any curvature beyond those two, as IVON's estimate sees it.
        intercept: The prior's gradient, less the last two times the mean.
        input_covariance: The sum of a a' over a batch, whose eigenvectors are the input axes.
        output_covariance: The same for the output gradients.
        average: That of the means at the end of the run.
        scales: Each layer site's step scale.
        prior_energy: A normal prior's mean energy under q, which spares each step a rotation.
        gradient_size: The recent size of the gradient, in the units of q.
    """

    others: Any
    momentum: Matrices
    fisher: Matrices
    prior: Matrices
    remainder: Matrices
    intercept: Matrices
    input_covariance: Matrices
    output_covariance: Matrices
    average: Matrices
    scales: Position
    prior_energy: jax.Array
    gradient_size: jax.Array


def when(is_due: Any, change: Callable[[T], T], state: T) -> T:
    """``change(state)`` if it is due."""
    return jax.lax.cond(is_due, change, lambda x: x, state)


@dataclass(frozen=True)
class Eigenbasis(Step):
    """Moves a `KroneckerGaussian`.

    Attributes:
        others: The step of the sites in no layer. Its options hold for the layers too.
        max_noise: Bounds the variance that minibatches give the mean, over the posterior's.
        follows_prior: Whether to find new bases in every period, for a prior whose shape changes.
    """

    others: SelfTuned
    max_noise: float = float("inf")
    follows_prior: bool = False

    def init(self, target: Target, q: Any, gradient: Callable[[], Any]) -> Memory:
        zeros, precision = optax.tree.zeros_like(q["rotated_loc"]), q["rotated_precision"]
        is_update = target.earlier is not None
        return Memory(
            others=self.others.init(target, q, gradient) if q["loc"] else None,
            momentum=zeros,
            fisher=zeros if is_update else precision,
            prior=zeros,
            remainder=precision if is_update else zeros,
            intercept=zeros,
            input_covariance=optax.tree.zeros_like(q["input_axes"]),
            output_covariance=optax.tree.zeros_like(q["output_axes"]),
            average=zeros,
            scales={n: x for n, x in target.step_scales().items() if n not in q["loc"]},
            gradient_size=jnp.zeros(()),
            prior_energy=target.prior_energy(
                target.params | target.init(jax.random.key(0)), target.draw_batch(jax.random.key(0))
            ),
        )

    def baseline(self, memory: Memory) -> tuple[Position | None, jax.Array]:
        return memory.others and self.others.baseline(memory.others), memory.prior_energy

    def __call__(
        self,
        family: Any,
        view: View,
        q: Any,
        estimate: Estimate,
        memory: Memory,
        clock: tuple[Any, Any],
        loss: Callable[[Any], jax.Array],
    ) -> tuple[Any, Any, jax.Array]:
        (i, num_steps), layers = clock, estimate.layers
        ok = jnp.isfinite(estimate.loss + sum(jnp.sum(x.curvature) for x in layers.values()))
        if q["loc"]:
            own = {name: q[name] for name in ("loc", "precision")}
            own, others, is_sound = self.others(
                family, view, own, estimate, memory.others, clock, loss
            )
            q, memory, ok = q | own, memory._replace(others=others), ok & is_sound
        # A network still travels late in a run, so less of its path is averaged.
        averaged = i + 1 - (num_steps * (9 if family.is_network else 5)) // 10
        rho: Any = 1 / (jnp.clip(i / 10, 10, 100) + jnp.maximum(averaged, 0))
        rho = rho if self.others.beta2 is None else 1 - self.others.beta2
        fisher = {
            name: jnp.where(ok, old + rho * (layers[name].curvature - old), old)
            for name, old in memory.fisher.items()
        }
        memory = memory._replace(fisher=fisher)
        is_small = view.target.layout.size <= 1000
        period = 1 if is_small or family.has_other_data else PERIOD
        pace = jnp.minimum(period * rho, 0.2)
        memory = when(i % period == 0, lambda x: _expand_prior(family, view, q, x, pace), memory)
        q, memory = self._move(family, view, q, memory, layers, ok, clock)

        weight = 1 / jnp.maximum(averaged, 1)
        average = optax.incremental_update(q["rotated_loc"], memory.average, weight)
        q |= {"rotated_loc": optax.tree.where(i + 1 >= num_steps, average, q["rotated_loc"])}
        memory = memory._replace(average=average)
        if view.target.earlier is not None:  # Other bases would lose the prior's correlations.
            return q, memory, ok
        is_open, turn = averaged < 0, (i + 1) // PERIOD
        weight = jnp.maximum(_COVARIANCE_PERIOD / (i + _COVARIANCE_PERIOD), 0.02)
        is_due = ok & is_open & (i % _COVARIANCE_PERIOD == 0)
        memory = when(is_due, lambda x: _observe(x, layers, weight), memory)
        interval = 1 if self.follows_prior else jnp.maximum(num_steps // PERIOD // _BASES, 8)
        is_due = jnp.where(turn < interval, turn & (turn - 1) == 0, turn % interval == 0)
        is_due &= is_open & ((i + 1) % PERIOD == 0)
        return *when(is_due, lambda x: _new_bases(family, view, *x), (q, memory)), ok

    def _move(
        self,
        family: KroneckerGaussian,
        view: View,
        q: Any,
        memory: Memory,
        layers: dict[str, LayerEstimate],
        ok: jax.Array,
        clock: tuple[Any, Any],
    ) -> tuple[Any, Memory]:
        (i, num_steps), target, precision = clock, view.target, precision_of(memory)
        momentum, steps, length, per_epoch = {}, {}, jnp.zeros(()), target.batches_per_epoch
        damping = _COLD_DAMPING * jnp.maximum(1 / target.temperature - 1, 0)
        damping *= target.prior_temperature  # A tempered prior has that stiffness already.
        damping = family.is_network * (damping + max(_BATCH_DAMPING * per_epoch**0.5 - 1, 0))
        weight: Any = 1.0
        if family.is_network:
            weight, memory = _clipping(family, memory, layers, precision, ok)
        for name, z in q["rotated_loc"].items():
            rest, old = memory.prior[name] + memory.remainder[name], memory.momentum[name]
            gradient = weight * layers[name].gradient + memory.intercept[name] + rest * z
            is_usable = ok & jnp.isfinite(gradient)
            momentum[name] = jnp.where(is_usable, old + (1 - _MOMENTUM) * (gradient - old), old)
            steps[name] = momentum[name] / (precision[name] + damping * memory.prior[name])
            length += jnp.sum(steps[name] ** 2 * memory.fisher[name])
        trusted = jnp.sqrt(_TRUST * target.num_observations / target.temperature / length)
        most = _NETWORK_RATE if family.is_network else _RATE
        usual = min(most, _RATE_BY_BATCH / per_epoch**0.5, 2 * self.max_noise / per_epoch)
        rate = jnp.minimum(usual, jnp.maximum(trusted, _LEAST_RATE))
        rate *= descent.rate_at(self.others.learning_rate, i, num_steps) / cast(
            float, SelfTuned.learning_rate
        )
        mean = optax.tree.add_scale(q["rotated_loc"], -rate, steps)
        moved = {"rotated_loc": mean, "rotated_precision": precision}
        return q | moved, memory._replace(momentum=momentum)


def _clipping(
    family: KroneckerGaussian,
    memory: Memory,
    layers: dict[str, LayerEstimate],
    precision: Matrices,
    ok: jax.Array,
) -> tuple[jax.Array, Memory]:
    """The factor that clips a batch's gradient. The last layer, which is small, shows its size."""
    names = [x.weight for x in family.layers if x.is_last] or list(layers)
    size = jnp.sqrt(sum(jnp.sum(layers[name].gradient ** 2 / precision[name]) for name in names))
    usual = jnp.where(memory.gradient_size > 0, memory.gradient_size, size)
    clipped = jnp.minimum(size, _LONGEST_GRADIENT * usual)
    moved = usual + (clipped - usual) / _GRADIENT_MEMORY
    moved = jnp.where(ok & jnp.isfinite(moved), moved, memory.gradient_size)
    return jnp.where(size > clipped, clipped / size, 1.0), memory._replace(gradient_size=moved)


def precision_of(memory: Memory) -> Matrices:
    """The precision of each layer, in its eigenbasis."""
    known = optax.tree.add(memory.fisher, memory.prior)
    return jax.tree.map(lambda x, r: jnp.maximum(x + r, 0.1 * x), known, memory.remainder)


def _prior_precision(family: KroneckerGaussian, view: View, q: Any, scales: Position) -> Position:
    """The curvature of each layer's own prior `as_normal`, by a secant across q.

    It is averaged over two values of the other sites, which may set its scale.
    """
    mean, std, target = family.mean(q), family.std(q), view.target
    names = [name for layer in family.layers for name in layer.sites]

    def own(position: Position) -> tuple[jax.Array, Position]:
        terms = target.terms(view.params | position, view.batch)
        totals = (target.power(name) * as_normal(terms[name]).total() for name in names)
        return -sum(totals, jnp.zeros(())), {name: prior_scale(terms[name].fn) for name in names}

    def slope(signs: jax.Array) -> tuple[Position, Position]:
        point = {n: x + signs[int(n in names)] * std[n] for n, x in mean.items()}
        return jax.grad(lambda x: own(point | x), has_aux=True)(
            {name: point[name] for name in names}
        )

    corners = jnp.array([[1.0, 1.0], [-1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]])
    (slopes, widths), found = jax.vmap(slope)(corners), {}
    for name, g in slopes.items():
        # Where a prior has no curvature, it counts as one far wider than itself and the weights.
        width = jnp.max(widths[name])
        width = jnp.where(jnp.isfinite(width), width, jnp.max(jnp.abs(mean[name])))
        least = (FLAT_WIDTH * jnp.maximum(scales[name], width)) ** -2
        found[name] = jnp.fmax((g[0] + g[1] - g[2] - g[3]) / (4 * std[name]), least)
    return found


def _expand_prior(
    family: KroneckerGaussian, view: View, q: Any, memory: Memory, rho: Any
) -> Memory:
    """Takes the prior's gradient and curvature afresh, from two opposite draws."""
    diagonal, remainder = _prior_precision(family, view, q, memory.scales), memory.remainder
    precision = q["precision"] | q["rotated_precision"]
    noise = normal_like(subkey(view.rng_key, family.layout.size + 2), precision)
    rotated = jax.tree.map(lambda e, p: e * jax.lax.rsqrt(p), noise, precision)
    offset, mean = {name: rotated.pop(name) for name in q["loc"]}, family.mean(q)
    if family.has_normal_prior:  # Its gradient is linear, and noise would lengthen the mean.
        offset = optax.tree.zeros_like(mean) | jax.tree.map(jax.lax.rsqrt, q["precision"])
    else:
        offset |= family.unrotate(q, rotated)

    def evaluate(sign: jax.Array) -> tuple[jax.Array, Position]:
        point = optax.tree.add_scale(mean, sign, offset)
        return jax.value_and_grad(lambda x: rest_energy(view, x, family.approximated))(point)

    energies, slopes = jax.vmap(evaluate)(jnp.array([1.0, -1.0]))
    if not family.has_normal_prior:
        change = {n: (slopes[n][0] - slopes[n][1]) / 2 - x * offset[n] for n, x in diagonal.items()}
        remainder = dict(remainder)
        for name, unexplained in family.rotate(q, change).items():
            x = rho * (unexplained - remainder[name] * rotated[name]) * rotated[name]
            remainder[name] += precision[name] * jnp.clip(jnp.nan_to_num(x), -0.5, 0.5)
    prior = family.rotate(q, diagonal, 2)
    gradient = family.rotate(q, {name: slopes[name].mean(axis=0) for name in diagonal})
    intercept = jax.tree.map(
        lambda g, p, r, z: g - (p + r) * z, gradient, prior, remainder, q["rotated_loc"]
    )
    energy = energies.mean() + sum(jnp.sum(x / precision[name]) for name, x in prior.items()) / 2
    energy = jnp.where(jnp.isfinite(energy), energy, memory.prior_energy)
    return memory._replace(
        prior=prior, remainder=remainder, intercept=intercept, prior_energy=energy
    )


@jax.default_matmul_precision("highest")
def _observe(memory: Memory, layers: dict[str, LayerEstimate], weight: Any) -> Memory:
    """Adds a batch to the covariances. With one output, weighted rows make the factors exact."""

    def weights(outputs: jax.Array) -> jax.Array:
        """A masked row has no gradient, and is left out."""
        return outputs if outputs.shape[1] == 1 else jnp.any(outputs != 0, axis=1, keepdims=True)

    inputs = {name: x.inputs * weights(x.outputs) for name, x in layers.items()}
    new = (
        {name: a.T @ a for name, a in inputs.items()},
        {name: x.outputs.T @ x.outputs for name, x in layers.items()},
    )
    old = memory.input_covariance, memory.output_covariance
    of_inputs, of_outputs = optax.incremental_update(new, old, weight)
    return memory._replace(input_covariance=of_inputs, output_covariance=of_outputs)


@jax.default_matmul_precision("highest")  # Else each change of basis would round the mean.
def _new_bases(family: KroneckerGaussian, view: View, q: Any, memory: Memory) -> tuple[Any, Memory]:
    """Moves to the eigenvectors of the covariances, in units that make the prior white."""
    diagonal = _prior_precision(family, view, q, memory.scales)
    q, momentum, fisher = jax.tree.map(lambda x: x, (q, memory.momentum, memory.fisher))
    remainder = dict(memory.remainder)
    for name, logs in jax.tree.map(jnp.log, family.as_matrices(diagonal)).items():
        scales = -logs.mean(axis=1) / 2, (logs.mean() - logs.mean(axis=0)) / 2
        covariances = memory.input_covariance[name], memory.output_covariance[name]
        of_values, of_slopes = [], []
        for side, log, covariance in zip(("input", "output"), scales, covariances, strict=True):
            scale, old = jnp.exp(log), q[f"{side}_axes"][name]
            whitened = covariance * jnp.outer(scale, scale)
            # A hint of each index keeps the axes of inputs that are always zero apart.
            whitened += (
                1e-7 * jnp.trace(whitened) / len(old) * jnp.diag(jnp.linspace(1, 2, len(old)))
            )
            axes = jnp.linalg.eigh(jnp.nan_to_num(whitened), symmetrize_input=False)[1]
            ratio = (q[f"{side}_scale"][name] / scale)[:, None]
            of_values.append(axes.T @ (ratio * old))
            of_slopes.append(axes.T @ (old / ratio))
            q[f"{side}_axes"][name], q[f"{side}_scale"][name] = axes, scale
        q["rotated_loc"][name] = of_values[0] @ q["rotated_loc"][name] @ of_values[1].T
        momentum[name] = of_slopes[0] @ momentum[name] @ of_slopes[1].T
        for curvature in (fisher, remainder):
            curvature[name] = of_slopes[0] ** 2 @ curvature[name] @ (of_slopes[1] ** 2).T
    prior = family.rotate(q, diagonal, 2)
    memory = memory._replace(momentum=momentum, fisher=fisher, prior=prior, remainder=remainder)
    return q | {"rotated_precision": precision_of(memory)}, memory
