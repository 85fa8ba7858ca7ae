"""Stochastic weight averaging-Gaussian (SWAG): a Gaussian fitted to the iterates of SGD.

With a learning rate r and a gradient g, a value w is stationary where
E[(w - mean) g] = r E[g^2] / 2. The left side is 1 under the posterior, so each value takes the rate
r = 2 / E[g^2]. That is too high for a network, so steps are capped at those of RMSprop, which
leaves a network's iterates colder than its posterior.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from numpyro_bnn._src.algorithms.averaging.swag_checks import check_moments
from numpyro_bnn._src.algorithms.laplace.mode_record import ModeRecord
from numpyro_bnn._src.algorithms.method import Algorithm, Method, Snapshot
from numpyro_bnn._src.algorithms.starts import Start, check_start, descend
from numpyro_bnn._src.algorithms.vi.rule.checks import check_progress, skipping_faults
from numpyro_bnn._src.curvature.descent import finite, reach
from numpyro_bnn._src.curvature.evidence import maximize_evidence
from numpyro_bnn._src.curvature.mode import Search, default_num_steps
from numpyro_bnn._src.distributions import Diagonal, Gaussian, LowRank
from numpyro_bnn._src.model.checks.training import STOCHASTIC
from numpyro_bnn._src.model.dependence import is_network, prior_scale_sites
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.minibatches import minibatched
from numpyro_bnn._src.model.target import Target, require_latents
from numpyro_bnn._src.options import Rate, check_choice, check_count, check_rate
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.posterior import gaussian_of
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.loop import iterate
from numpyro_bnn._src.runtime.noise import split, subkey
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Array, Position

# The default cap on a step. A network needs it to stay stable; other models should seldom reach it.
_NETWORK_RATE, _OTHER_RATE = 0.03, 4.0
_BATCHES, _MAX_BATCH_SIZE = 8, 128  # By default, an epoch has enough batches to be noisy.
# The iterates forget their past in about an epoch, so the mean's error is 1 / sqrt(epochs).
_AMPLE_EPOCHS, _AMPLE_STEPS = 1000, (40_000, 400_000)
_CHEAP_STEPS = 4e8  # Steps times values times rows of a batch that cost next to nothing.
_AMPLE_ADAM_STEPS = 5000  # In a run that is long because it is cheap, the rest go to SGD.

_DECAY = 0.99  # Of the running mean of the squared gradient.
_BURN_IN = 0.2  # The share of SGD's steps that is discarded.
_SNAPSHOTS = 400, 10_000  # Of a large model, and of a small one.
_SNAPSHOT_BUDGET = 1e6  # Snapshots times values, between those limits.
_LEAST_SPREAD = 1e-6  # Of a value's size: about what float32 resolves.
_OSCILLATING = -0.8  # A value that only changes sides has an autocorrelation near -1.

# What `diagnose` accepts.
_MIN_TEMPERATURE = 0.6  # The iterates' variance, as a share of the posterior's.
_MAX_CORRELATION = 0.5  # Between successive snapshots.
_MAX_RISE = 0.5  # Of the energy during SGD, in nats a row.


def swag(
    structure: Literal["lowrank", "diag"] = "lowrank",
    *,
    num_steps: int | None = None,
    rank: int = 20,
    learning_rate: Rate | None = None,
    start: Start = None,
) -> Method:
    """Stochastic weight averaging-Gaussian (SWAG): a Gaussian fitted to the iterates of SGD.

    It runs Adam to a mode, and then SGD around that mode. The Gaussian has the mean and the
    variances of SGD's iterates. Use it to cover one mode of a network at about the cost of
    training, or in an `ensemble` to cover several. A network's iterates spread far less than its
    posterior does, so judge the fit on held-out data.

    The spread comes from the noise of minibatches. If `fit` is given no ``batch_size``, a batch is
    an eighth of the rows, up to a limit of 128.

    Args:
        structure: The default, ``"lowrank"``, gives the Gaussian half the correlations among
            ``rank`` snapshots of the iterates. ``"diag"`` leaves the correlations out.
        num_steps: The total number of steps. Adam takes half of them, unless there is a ``start``.
            The default is twice that of `map_estimate`, and more if steps are cheap. Raise it if
            `diagnose` reports ``iterates_drift``.
        rank: How many snapshots are kept, each as large as the model. The default is 20.
        learning_rate: The longest step that SGD may take in any value, relative to its site's
            scale. Steps are shorter where that already gives the posterior's spread. The default
            is 0.03 for a network and 4 for other models. Raise it for a wider Gaussian. A schedule,
            as optax makes one, counts SGD's steps alone.
        start: Where SGD begins, in place of Adam's search: a point estimate, a Gaussian posterior
            (its mean is used), a dict of values by site, or ``"init"`` for a trained module's own.
            The default is None.

    Returns:
        A method for `fit`, whose posterior holds a `Gaussian`.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 64)
        >>> y = 2 * x + 0.5 * np.resize([1, -1, -1, 1], 64)
        >>> posterior = bnn.fit(model, key, x, y, method=bnn.methods.swag(), progress_bar=False)
        >>> gaussian = posterior.distribution
        >>> print(f"{gaussian.mean[0]:.1f} +- {gaussian.variance()[0] ** 0.5:.1f}")
        2.0 +- 0.1

    References:
        Maddox, Izmailov, Garipov, Vetrov and Wilson, "A Simple Baseline for Bayesian Uncertainty
        in Deep Learning", NeurIPS 2019.
    """
    check_choice("structure", structure, ("lowrank", "diag"))
    check_sgd(num_steps, rank, learning_rate, start)
    is_diagonal = structure == "diag"

    def run(target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
        options = num_steps, rank, learning_rate, start
        return posterior_of(
            run_sgd(target, rng_key, runner, *options, lambda x: Snapshot(posterior_of(x)))
        )

    def posterior_of(iterates: "Iterates") -> Posterior:
        target, layout = iterates.target, iterates.target.layout
        scales = jax.device_get(target.step_scales())
        units, given = np.zeros((2, layout.size))
        for name, part in layout.slices.items():
            units[part], given[part] = scales[name], iterates.evidence_variances.get(name, 0.0)
        return Posterior(
            target,
            iterates.moments.gaussian(is_diagonal, units, given),
            method="swag (diag)" if is_diagonal else "swag",
            history=iterates.history,
            record=iterates.record,
        )

    return Method("swag", Algorithm(run), admits=STOCHASTIC)


@dataclass(frozen=True, eq=False, kw_only=True)
class SwagRecord(ModeRecord):
    """The record of a Gaussian that was fitted to the iterates of SGD.

    Attributes:
        iterate_temperature: The share of the posterior's variance that the step sizes allow.
        snapshot_correlation: The mean correlation between successive snapshots.
        energies: The energy where SGD began, at the mean of its iterates, and where it ended.
        progress: The steps that were taken, planned, and skipped because they were not finite.
    """

    kind = "swag"

    iterate_temperature: float | None = None
    snapshot_correlation: float | None = None
    energies: np.ndarray | None = None
    progress: np.ndarray | None = None

    def faults(self, posterior: Posterior) -> list[str]:
        """Many skipped steps."""
        return skipping_faults(self.progress)

    def check(self, posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
        """Checks that SGD was stable and, except in a network, that the moments are right."""
        target, held = posterior.target, self.evidence_sites or ()
        temperature, correlation = self.iterate_temperature, self.snapshot_correlation
        if temperature is None or correlation is None:
            findings.flag(
                "unchecked",
                f"The method {posterior.method} did not record whether its iterates settled.",
                "Compare it with `methods.swag`, and score it on held-out rows.",
            )
        else:
            findings.stats["iterate_temperature"] = temperature
            findings.stats["snapshot_correlation"] = correlation
        check_progress(self.progress, findings)
        self.check_evidence(findings)
        self._check_stability(posterior, findings)
        if latent := [name for name in held if name in target.layout.names]:
            findings.notes.append(f"The sites {latent} take their Gaussian from the evidence.")
        if is_network(target):
            findings.notes.append(
                "A network's iterates are colder than its posterior, and still wander. Their "
                "Gaussian describes the optimiser's path in one basin: score it on held-out rows."
            )
            return
        if temperature is not None and not temperature >= _MIN_TEMPERATURE:
            findings.flag(
                "iterates_too_cold",
                f"The iterates have only about {temperature:.0%} of the posterior's variance.",
                "Raise `learning_rate`, use smaller batches, or use `laplace`.",
            )
        if correlation is not None and not correlation <= _MAX_CORRELATION:
            findings.flag(
                "iterates_drift",
                f"Successive snapshots have a correlation of {correlation:.2f}, so they have not "
                "settled.",
                "Raise `num_steps`, or use larger batches.",
            )
        if isinstance(posterior.distribution, Gaussian) and not target.training:
            check_moments(target, posterior.distribution, held, rng_key, findings)
        findings.notes.append("Iterates understate the variance of correlated values.")

    def next_method(self, posterior: Posterior) -> Method:
        """SWAG again, with the same structure."""
        is_diagonal = isinstance(gaussian_of(posterior, "posterior").structure, Diagonal)
        return swag("diag" if is_diagonal else "lowrank")

    def _check_stability(self, posterior: Posterior, findings: Findings) -> None:
        if self.energies is None:
            return
        target, temperature = posterior.target, posterior.temperature
        first, middle, last = self.energies / target.num_observations * temperature
        findings.stats["loss_change"] = change = last - first
        # A posterior's own draws lie about half a nat above the mode for each value.
        usual = 0 if is_network(target) else (target.layout.size + 4) * temperature
        if not max(middle, last) - first <= _MAX_RISE + usual / target.num_observations:
            findings.flag(
                "step_too_large",
                f"The iterates lose {change:.2g} nats a row against the point where they began.",
                "Lower `learning_rate`, or use larger batches.",
            )


class Moments(NamedTuple):
    """Running moments of snapshots, by Welford's rule on their offsets from a fixed point.

    The mean square less the squared mean would lose a spread of 0.01 around 100 in float32.

    Attributes:
        origin: The fixed point.
        size: The number of snapshots so far.
        mean: The mean of their offsets.
        squares: The sum of their squared deviations from the mean.
        columns: The offsets of a few snapshots, evenly spaced in time.
    """

    origin: jax.Array
    size: jax.Array
    mean: jax.Array
    squares: jax.Array
    columns: jax.Array

    @classmethod
    def around(cls, origin: np.ndarray, rank: int) -> "Moments":
        """The moments of no snapshots."""
        zeros = np.zeros((rank, len(origin)), origin.dtype)
        return cls(origin, np.int32(0), zeros[0], zeros[0], zeros)  # type: ignore[arg-type]

    def add(self, vector: jax.Array, total: jax.Array) -> "Moments":
        """The moments with one more of ``total`` snapshots."""
        offset, count = vector - self.origin, self.size + 1
        mean = self.mean + (offset - self.mean) / count
        squares = self.squares + (offset - self.mean) * (offset - mean)
        # Columns come from odd and even steps by turns, so that `is_oscillating` can tell.
        place = self.size * len(self.columns) // total
        is_due = ((self.size - place) % 2 == 0) | (total < 2 * len(self.columns))
        columns = self.columns.at[place].set(jnp.where(is_due, offset, self.columns[place]))
        return Moments(self.origin, count, mean, squares, columns)

    @property
    def deviations(self) -> np.ndarray:
        """Rows D whose D'D estimates the covariance."""
        centered = np.asarray(self.columns, float) - np.asarray(self.mean, float)
        return centered / np.sqrt(len(centered) - 1)

    @property
    def correlations(self) -> np.ndarray:
        """Each value's correlation between one column and the next."""
        rows = self.deviations
        return (rows[1:] * rows[:-1]).sum(axis=0) / (rows**2).sum(axis=0).clip(min=1e-100)

    @property
    def is_oscillating(self) -> np.ndarray:
        """Which values only change sides at each step, as those with no gradient noise do.

        Their variances are right, but all of them would seem perfectly correlated.
        """
        return self.correlations < _OSCILLATING

    def gaussian(
        self, is_diagonal: bool, units: np.ndarray | float = 0.0, given: np.ndarray | float = 0.0
    ) -> Gaussian:
        """The variances of all the snapshots, alone or with half the correlations of the columns.

        Twenty columns alone would miss each variance by a third.

        Args:
            is_diagonal: Whether to leave the correlations out.
            units: Each value's scale, which keeps its variance positive.
            given: The variances of values that did not move.
        """
        mean = np.asarray(self.origin) + np.asarray(self.mean)
        least = (_LEAST_SPREAD * np.maximum(np.abs(mean), units, dtype=float)) ** 2
        variance = np.maximum(np.asarray(self.squares, float) / (int(self.size) - 1) + given, least)
        if is_diagonal:
            return jax.device_put(Gaussian(mean, Diagonal((1 / variance).astype(mean.dtype))))
        rows = self.deviations
        lengths = np.linalg.norm(rows, axis=0)
        shared = variance / 2 * ((lengths > 0) & ~self.is_oscillating)
        rows *= np.sqrt(shared) / np.maximum(lengths, 1e-100)
        structure = LowRank.from_covariance(variance - shared, rows)
        return Gaussian(jnp.asarray(mean), structure)


class Iterates(NamedTuple):
    """What is kept of a run of SGD.

    Attributes:
        target: The target with its minibatches and its fitted ``param`` sites.
        moments: The moments of the snapshots.
        evidence_variances: The flat variances of the sites that the evidence set and SGD held.
        history: The energy at each step of Adam, and then of SGD.
        record: What `diagnose` needs.
    """

    target: Target
    moments: Moments
    evidence_variances: dict[str, np.ndarray]
    history: np.ndarray
    record: SwagRecord


def check_sgd(num_steps: int | None, rank: int, learning_rate: Rate | None, start: Start) -> None:
    """Checks the options of `run_sgd`."""
    check_count("rank", rank, 2)
    check_count("num_steps", num_steps, 2 * _least_steps(rank), optional=True)
    check_rate("learning_rate", learning_rate, optional=True)
    check_start(start)


def run_sgd(
    target: Target,
    rng_key: jax.Array,
    runner: Runner,
    num_steps: int | None,
    rank: int,
    learning_rate: Rate | None,
    start: Start,
    so_far: Callable[[Iterates], Snapshot] | None = None,
) -> Iterates:
    """Descends to a mode, and collects the iterates of SGD there."""
    require_latents(target, "SWAG")
    if target.batching is None:
        batch_size = int(np.clip(target.num_observations // _BATCHES, 1, _MAX_BATCH_SIZE))
        try:
            target = minibatched(target, batch_size)
        except ModelError as error:
            raise ModelError(f"SWAG takes its spread from minibatches. {error}") from error
    if target.batching is None:
        raise ModelError("SWAG takes its spread from minibatches, so it needs several rows.")
    cheap = _CHEAP_STEPS / (target.layout.size * target.batching.batch_size)
    ample = np.clip(_AMPLE_EPOCHS * target.batches_per_epoch, *_AMPLE_STEPS)
    usual = default_num_steps(target)
    total = num_steps or int(max(2 * usual, min(cheap, ample), 2 * _least_steps(rank)))
    descent = total // 2 if num_steps else min(total // 2, max(usual, _AMPLE_ADAM_STEPS))
    search = Search(target, True, descent if start is None else 0, runner=runner)
    descent_key, evidence_key, sgd_key = split(rng_key, 3)
    held = prior_scale_sites(target)
    rate = learning_rate or (_NETWORK_RATE if is_network(target) else _OTHER_RATE)
    with runner.stage("swag", total) as stage:
        point, history = descend(search, descent_key, start, stage)
        marginal = maximize_evidence(search, evidence_key, point, held) if held else None
        point = stage.kept("mode", marginal.point if marginal else point, (target, rng_key, point))
        target = target.with_params(point)
        variances = marginal.variances(held) if marginal else {}

        def iterates(moments: Moments, energies: np.ndarray, record: SwagRecord) -> Iterates:
            record = replace(record, evidence_offset=marginal.offset if marginal else None)
            return Iterates(target, moments, variances, np.concatenate([history, energies]), record)

        watch = None if so_far is None else lambda *found: so_far(iterates(*found))
        count = total - search.num_steps
        return iterates(*_collect(target, sgd_key, point, held, count, rank, rate, stage, watch))


def _least_steps(rank: int) -> int:
    """The fewest steps that give ``rank`` snapshots."""
    return int(np.ceil(rank / (1 - _BURN_IN))) + 1


class _Sgd(NamedTuple):
    """What stays the same during SGD.

    Attributes:
        held: The sites that do not move.
        limits: The cap on each value's step.
        stride: The steps from one snapshot to the next.
        burn_in: How many snapshots are discarded.
        total: How many are kept.
        schedule: What multiplies the limits at each step, if anything.
    """

    target: Target
    held: tuple[str, ...]
    limits: Position
    rng_key: jax.Array
    stride: jax.Array
    burn_in: jax.Array
    total: jax.Array
    schedule: Callable[[Any], jax.Array] | None


#: The snapshot's number, the position, the mean squared gradient, and the moments so far.
_State = tuple[Array, Position, Position, Moments]
#: The position, the mean squared gradient, the summed energy, and the steps that were not finite.
_Carry = tuple[Position, Position, jax.Array, jax.Array]


def _snapshot(sgd: _Sgd, state: _State) -> tuple[_State, tuple[jax.Array, ...]]:
    """Steps to the next snapshot. Also gives the energy, the temperature and the lost steps."""
    target, (turn, position, squares, moments) = sgd.target, state
    # Gradients vanish at a mode, so the first steps would all be as long as they may.
    warmup = jnp.minimum(2 * (turn + 1) / (sgd.burn_in + 1), 1)

    def step(i: jax.Array, carry: _Carry) -> _Carry:
        position, squares, energies, lost = carry
        # Fresh batches: those of one epoch have noise that cancels by its end.
        batch = target.draw_batch(subkey(sgd.rng_key, i))
        energy, gradient = jax.value_and_grad(target.energy)(position, batch)
        gradient, share = finite(gradient), jnp.maximum(1 / (i + 1), 1 - _DECAY)
        squares = jax.tree.map(lambda v, g: v + share * (g**2 - v), squares, gradient)
        factor = warmup if sgd.schedule is None else sgd.schedule(i)
        moved = {
            name: x - jnp.minimum(2 * root, factor * sgd.limits[name]) * (root * gradient[name])
            for name, x in position.items()
            if name not in sgd.held
            for root in [jax.lax.rsqrt(squares[name] + 1e-24)]
        }
        return position | moved, squares, energies + energy, lost + ~jnp.isfinite(energy)

    first, zero = turn * sgd.stride, jnp.zeros(())
    position, squares, energies, lost = jax.lax.fori_loop(
        first, first + sgd.stride, step, (position, squares, zero, zero)
    )
    factor = 1 if sgd.schedule is None else sgd.schedule(first)
    temperatures = [
        jnp.minimum(factor * sgd.limits[name] * jnp.sqrt(squares[name]) / 2, 1).ravel()
        for name in position
        if name not in sgd.held
    ]
    added = moments.add(target.layout.ravel(position), sgd.total)
    moments = optax.tree.where(turn >= sgd.burn_in, added, moments)
    stats = energies / sgd.stride, jnp.concatenate(temperatures).mean(), lost
    return (turn + 1, position, squares, moments), stats


def _collect(
    target: Target,
    rng_key: jax.Array,
    point: Position,
    held: tuple[str, ...],
    num_steps: int,
    rank: int,
    learning_rate: Rate,
    stage: Runner,
    so_far: Callable[[Moments, np.ndarray, SwagRecord], Snapshot] | None,
) -> tuple[Moments, np.ndarray, SwagRecord]:
    """Runs SGD from a mode. Returns the moments, the energy at each step, and the record."""
    layout = target.layout
    wanted = int(np.clip(_SNAPSHOT_BUDGET / layout.size, *_SNAPSHOTS))
    count = min(num_steps, max(wanted, _least_steps(rank)))
    stride = num_steps // count
    stride -= stride % 2 == 0  # A stiff value changes sides at each step.
    count, scales = num_steps // stride, target.step_scales()
    burn_in = int(_BURN_IN * count)
    position = {name: point[name] for name in layout.names}
    schedule = learning_rate if callable(learning_rate) else None
    limits = _limits(position, scales, 1.0 if callable(learning_rate) else float(learning_rate))
    counts: Any = np.array([stride, burn_in, count - burn_in], np.int32)
    sgd = _Sgd(target, held, limits, rng_key, counts[0], counts[1], counts[2], schedule)
    position = jax.device_get(position)
    origin = np.concatenate([np.ravel(position[name]) for name in layout.names])
    state: _State = (
        np.zeros((), np.int32),
        position,
        jax.tree.map(np.zeros_like, position),
        Moments.around(origin, rank),
    )

    def snapshot(found: tuple[_State, tuple[np.ndarray, ...]]) -> Snapshot | None:
        moments, (energies, _, lost) = jax.device_get(found[0][3]), found[1]
        filled = int(moments.size) * rank // (count - burn_in)
        if so_far is None or filled < 2:
            return None
        progress = np.array([len(energies) * stride, num_steps, int(lost.sum())])
        moments = moments._replace(columns=moments.columns[:filled])
        return so_far(
            moments, np.repeat(energies, stride), SwagRecord(evidence_sites=held, progress=progress)
        )

    (_, last, _, moments), (energies, temperatures, lost) = iterate(
        _snapshot, sgd, state, count, stage, steps_each=stride, so_far=so_far and snapshot
    )
    stage.advance(num_steps - count * stride)
    moments = jax.device_get(moments)
    if not np.isfinite(moments.squares).all():
        raise ModelError("SWAG's iterates are not finite. Lower `learning_rate`.")
    correlations = moments.correlations[(moments.squares > 0) & ~moments.is_oscillating]
    search, mean = Search(target, True, 0), layout.unravel(moments.origin + moments.mean)
    record = SwagRecord(
        evidence_sites=held,
        iterate_temperature=float(temperatures[burn_in:].mean()),
        snapshot_correlation=float(correlations.mean()) if correlations.size else 0.0,
        energies=np.array([search.evaluate(search.settled(x))[0] for x in (position, mean, last)]),
        progress=np.array([num_steps, num_steps, int(lost.sum())]),
    )
    return moments, np.repeat(energies, stride), record


@compiled
def _limits(position: Position, scales: Position, learning_rate: float) -> Position:
    return {name: learning_rate * reach(x, scales[name]) for name, x in position.items()}
