"""The tempered density of a model. It alone says what a scale, a mask or a temperature means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from numpyro_bnn._src.distributions import Diagonal, Gaussian
from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model import rows
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.density import LogDensity, Term, terms_of
from numpyro_bnn._src.model.enumeration.posterior import with_classes
from numpyro_bnn._src.model.processes import quadrature
from numpyro_bnn._src.model.processes.messages import Processes
from numpyro_bnn._src.model.sites import (
    Structure,
)
from numpyro_bnn._src.model.start import network_scale, noise_at_once, prior_scale, starting_value
from numpyro_bnn._src.model.state.memo import Memo
from numpyro_bnn._src.model.state.mode import Mode
from numpyro_bnn._src.model.tracing import bijector, constraining, run
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.runtime.compiled import compiled_for_one_run
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.runtime.sharded import Sharded
from numpyro_bnn._src.runtime.sources import Stored
from numpyro_bnn._src.types import KEY, Batch, Message, Position, Temper, Trace

_STATIC = {"static": True}
_LARGE_NETWORK = 10**6  # Weights, frozen ones included.
_NUMBERS_AT_ONCE = 2**20  # Of the data, in one pass of a sum over all the rows.
_NOISE = 2**20  # Which subkey of a batch's key the model's own noise comes from.


class EarlierPosterior(NamedTuple):
    """An earlier posterior as the prior: ``gaussian^(1 - forgetting) own prior^forgetting``."""

    gaussian: Gaussian
    forgetting: Any


@dataclass(frozen=True)
class Training:
    """How a model's steps of training differ from its other runs.

    Attributes:
        digest: That of the program of such a step, which the call's fingerprint does not cover.
        cause: What makes them differ, as the start of a sentence.
        normalizes: Whether a batch norm uses the statistics of its batch.
        is_random: Whether the density is random outside training too.
        is_optional: Whether it is only a module's dropout, which other methods switch off.
    """

    digest: str
    cause: str
    normalizes: bool = False
    is_random: bool = False
    is_optional: bool = False


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Start:
    """How a target's starting values depart from the usual ones.

    Attributes:
        shifts: What is added to each latent site's unconstrained start, to make the density finite.
        dispersion: What multiplies the random part of every start, for the same purpose.
        values: Unconstrained values at which some latent sites start, whatever the key.
        gains: What multiplies the starting values and the step scales of some real latent sites.
        given: Unconstrained values from a method's ``start``, which overrule all the rest.
        shuffled: Sites whose starting values are dealt out afresh by each key.
    """

    shifts: dict[str, Any]
    dispersion: Any = field(default_factory=lambda: np.float32(1))
    values: Position = field(default_factory=dict)
    gains: Position = field(default_factory=dict)
    given: Position = field(default_factory=dict)
    shuffled: tuple[str, ...] = field(default=(), metadata=_STATIC)


@dataclass(frozen=True, eq=False, repr=False)
class BaseTarget:
    """The fields and the density of a `Target`, for the code that builds and checks one.

    Attributes:
        call: The model and its data.
        temperature: T.
        tempers_prior: Whether the prior too is raised to 1/T.
        params: The unconstrained values of the ``param`` sites.
        start: How `init` departs from the usual starting values.
        structure: The table of sites.
        likelihood: The names of the likelihood sites.
        batching: How minibatches are drawn, or None if every batch is all the data.
        columns: The column names of each argument that was a table.
        earlier: What `update` has put in the place of the model's prior, if anything.
        frozen: ``param`` sites that no position replaces.
        training: Set if each batch of `draw_batch` runs the model in training mode.
    """

    call: Call
    temperature: Any
    tempers_prior: Any
    params: Position
    start: Start
    structure: Structure = field(metadata=_STATIC)
    likelihood: tuple[str, ...] = field(metadata=_STATIC)
    batching: rows.Batching | None = field(metadata=_STATIC)
    columns: tuple[tuple[str, tuple[Any, ...]], ...] = field(metadata=_STATIC)
    earlier: EarlierPosterior | None = None
    frozen: tuple[str, ...] = field(default=(), metadata=_STATIC)
    training: Training | None = field(default=None, metadata=_STATIC)

    def __repr__(self) -> str:
        return f"Target({self.layout.size:,} latent values, likelihood {list(self.likelihood)})"

    @cached_property
    def memo(self) -> Memo:
        """What has been worked out for this very target, while its model has stayed the same."""
        return Memo()

    @property
    def layout(self) -> Layout:
        """The order of the latent sites in a flat vector, with ``ravel`` and ``unravel``."""
        latent = [site for site in self.structure.sites if site.kind == "latent"]
        return Layout(tuple(s.name for s in latent), tuple(s.free_shape for s in latent))

    @property
    def num_observations(self) -> int:
        """The number of rows of the largest likelihood site, or of the arguments."""
        sites = [self.structure.by_name[name] for name in self.likelihood]
        lengths = [site.shape[0] for site in sites if site.shape]
        return max(lengths, default=0) or rows.count_rows(self.call, self.structure) or 1

    @property
    def batches_per_epoch(self) -> float:
        """N/B, which is 1 without minibatches."""
        return self.batching.batches_per_epoch if self.batching else 1.0

    @property
    def observations_per_batch(self) -> float:
        """B, which is N without minibatches."""
        return self.num_observations / self.batches_per_epoch

    @property
    def as_given(self) -> Call | None:
        """The `Call.given` of the model on other inputs: None unless it has a GP."""
        return self.call if self.structure.processes() else None

    @property
    def prior_temperature(self) -> Any:
        """The temperature of the prior: T if the whole posterior is tempered, and else 1."""
        return self.temperature * self.tempers_prior + ~self.tempers_prior

    @property
    def temper(self) -> Temper:
        """Which of the likelihood and the posterior is raised to 1/T."""
        return "posterior" if self.tempers_prior else "likelihood"

    @property
    def prior_share(self) -> Any:
        """The power of the model's own prior in unconstrained space, which `update` lowers."""
        return 1 if self.earlier is None else self.earlier.forgetting

    @property
    def is_random(self) -> bool:
        """Whether the model draws noise even outside training."""
        return self.training is not None and self.training.is_random

    @property
    def fitted_params(self) -> tuple[str, ...]:
        """The ``param`` sites that an optimiser moves: all but the statistics of batch norms."""
        return tuple(name for name in self.params if name not in self.structure.statistics)

    def with_all_rows(self) -> Self:
        """The target whose every batch is all the data."""
        return replace(self, batching=None)

    def with_start(self, **changes: Any) -> Self:
        """The target with other values in some fields of its `Start`."""
        return replace(self, start=replace(self.start, **changes))

    def divided(self, mesh: Mesh) -> Self | None:
        """The target with its rows divided among devices, or None if they cannot be."""
        call, structure = self.call, self.structure
        if self.batching:
            names = self.batching.arrays
        elif structure.processes("ties_rows"):  # Each device would need all the rows.
            names = ()
        else:
            names = call.of_length(rows.count_rows(call, structure) or 0)

        def divide(array: np.ndarray) -> Sharded:
            return Sharded.of(array.shape, array.dtype, mesh, lambda start, stop: array[start:stop])

        divided = {n: divide(np.asarray(call.arrays[n])) for n in names if n not in call.sources}
        return replace(self, call=replace(call, arrays=call.arrays | divided)) if names else None

    def with_params(self, position: Position) -> Self:
        """Sets the ``param`` sites, as after fitting them.

        Args:
            position: Unconstrained values by site. Only its ``param`` sites are read.

        Returns:
            A target with those values.
        """
        moved = {name: x for name, x in position.items() if name not in self.frozen}
        return replace(self, params={n: moved.get(n, x) for n, x in self.params.items()})

    def with_initial_params(self, rng_key: jax.Array) -> Self:
        """The target with the values that the model gives its ``param`` sites."""
        names = self.structure.names("param")
        if not names:
            return self
        values = _start(replace(self, params={}), rng_key)[0]
        values |= {name: self.params[name] for name in self.frozen}
        return replace(self, params={name: values[name] for name in names})

    def init(self, rng_key: jax.Array) -> Position:
        """Gives a starting position that suits a network.

        Args:
            rng_key: Chooses the position.

        Returns:
            Unconstrained values by latent site. Under `update` they are the earlier posterior mean.
        """
        if self.earlier is not None:
            values = self.layout.unravel(self.earlier.gaussian.mean)
        else:
            values = _start(self.with_all_rows(), rng_key)[0]
        return {name: self.start.given.get(name, values[name]) for name in self.layout.names}

    def step_scales(self) -> Position:
        """For each latent and ``param`` site, a distance over which it is safe to move."""
        return _start(self, fixed_key())[1]

    def draw_batch(self, rng_key: jax.Array, step: Any = None) -> Batch:
        """Draws a minibatch, at a cost that does not grow with the data.

        Args:
            rng_key: A fresh key for each batch, or one key for a whole run if ``step`` is given.
            step: The number of the step, to go through the data by epochs. By default the rows
                are drawn afresh.

        Returns:
            The indices of the rows, or None if the target has no minibatches. If the model has
            dropout or the like, the batch also holds a key, and runs the model in training mode.
        """
        batch = self.batching.draw(rng_key, step) if self.batching else None
        if self.training is None:
            return batch
        # The model gets JAX's usual generator, which all its samplers take.
        words = jax.random.key_data(subkey(subkey(rng_key, _NOISE), 0 if step is None else step))
        return (batch or {}) | {KEY: jax.random.wrap_key_data(words, impl="threefry2x32")}

    @property
    def is_large(self) -> bool:
        """Whether a pass over the rows is costly, and memory may hold only a minibatch."""
        size = self.layout.size + sum(x.size for x in self.call.frozen.values())
        return self.batching is not None and size >= _LARGE_NETWORK

    def over_rows(self, fn: Callable[[Batch, jax.Array], Any]) -> Any:
        """What ``fn(batch, rng_key)`` estimates, from all the rows but a part of them at a time."""
        if self.batching is None:
            return fn(None, fixed_key())
        if self.is_large:
            return self.batching.average(fn, self.batching.batch_size)
        width = sum(x.size for x in self.call.data.values()) / self.batching.num_rows
        is_image = any(x.ndim > 2 for x in self.call.data.values())  # Convolutions swell these.
        count = _NUMBERS_AT_ONCE / max(width, 64) / (8 if is_image else 1)
        return self.batching.average(fn, max(int(count), 32))

    def trace(
        self, position: Position, batch: Batch, rng_key: Any = None, processes: Any = None
    ) -> Trace:
        """Runs the model once on a batch, which is a step of training if it holds a key."""
        position, rows = self._completed(position), dict(batch or {})
        mode, rng_key = Mode(is_training=KEY in rows), rows.pop(KEY, rng_key)
        if rows and self.batching:
            return self.batching.trace(self.call, position, rows, rng_key, processes, mode)
        return run(self.call, constraining(position), rng_key, processes=processes, mode=mode)

    def _completed(self, position: Position) -> Position:
        return self.params | position | {name: self.params[name] for name in self.frozen}

    def terms_under(
        self, position: Position, batch: Batch, rng_key: Any, processes: Processes | None
    ) -> dict[str, Term]:
        """Runs the model once, with the residuals of its GPs as ``processes`` sets them."""
        terms = terms_of(self.trace(position, batch, rng_key, processes), self._completed(position))
        return self.batching.weighted(terms, batch) if batch and self.batching else terms

    def terms(
        self, position: Position, batch: Batch = None, rng_key: jax.Array | None = None
    ) -> dict[str, Term]:
        """Runs the model, and returns its sample sites."""
        under = partial(self.terms_under, position, batch, rng_key)
        sparse, sites = self.structure.processes("has_residuals"), self.structure.sites
        if not sparse:
            return under(None)
        later = [s for s in sites[sites.index(sparse[0]) :] if s.family and s not in sparse]
        names = tuple(site.name for site in later if not site.is_integrated_out)
        return quadrature.averaged(under, self.structure.num_residuals, names)

    def power(self, name: str) -> Any:
        """The exponent of a site's density in the target."""
        return (
            1 / self.temperature
            if name in self.likelihood
            else self.prior_share / self.prior_temperature
        )

    def earlier_log_prob(self, position: Position) -> Any:
        """What an earlier posterior, which is tempered already, adds to the log density."""
        if self.earlier is None:
            return 0.0
        gaussian, forgetting = self.earlier
        if isinstance(gaussian.structure, Diagonal):  # By site: joining them is slow.
            mean, precision = map(
                self.layout.unravel, (gaussian.mean, gaussian.structure.precision)
            )
            distance = sum(jnp.sum(precision[n] * (position[n] - m) ** 2) for n, m in mean.items())
            return (1 - forgetting) * ((self.layout.size - distance) / 2 - gaussian.entropy())
        return (1 - forgetting) * gaussian.log_prob(self.layout.ravel(position))

    def log_density(self, position: Position, batch: Batch = None) -> LogDensity:
        """Computes the parts of the untempered log density.

        Args:
            position: The unconstrained values, by site.
            batch: A minibatch from `draw_batch`. By default all the data is used.

        Returns:
            ``log_likelihood``, ``log_prior`` and ``log_jacobian``, each unbiased under a minibatch.
        """
        if batch is None and any(isinstance(x, Stored) for x in self.call.sources.values()):
            # Recomputed for a gradient, which would else keep what it needs of every row.
            on_batch = jax.checkpoint(self._log_density)
            return self.over_rows(lambda batch, _: on_batch(position, batch))
        return self._log_density(position, batch)

    def _log_density(self, position: Position, batch: Batch) -> LogDensity:
        terms, zero = self.terms(position, batch), jnp.zeros(())
        return LogDensity(
            sum((t.total() for name, t in terms.items() if name in self.likelihood), zero),
            sum((t.total() for name, t in terms.items() if name not in self.likelihood), zero),
            sum((t.log_jacobian() for t in terms.values()), zero),
        )

    def energy(self, position: Position, batch: Batch = None, *, jacobian: bool = True) -> Any:
        """Computes minus the tempered log density, which samplers and optimisers work on.

        Args:
            position: The unconstrained values, by site.
            batch: A minibatch from `draw_batch`. By default all the data is used.
            jacobian: Whether to include the Jacobian, which is never tempered, as by default.
                Without it this is the density in the model's own coordinates.

        Returns:
            A scalar, which is unbiased under a minibatch.
        """
        parts = self.log_density(position, batch)
        return (
            self._prior_energy(position, parts, jacobian) - parts.log_likelihood / self.temperature
        )

    def prior_energy(self, position: Position, batch: Batch = None) -> Any:
        """The energy without the likelihood."""
        return self._prior_energy(position, self.log_density(position, batch), True)

    def _prior_energy(self, position: Position, parts: LogDensity, jacobian: bool) -> Any:
        total = self.prior_share * parts.log_prior / self.prior_temperature + self.earlier_log_prob(
            position
        )
        if self.earlier is None and not jacobian:
            return -total
        return -total - (self.prior_share - (not jacobian)) * parts.log_jacobian

    def constrain(self, position: Position) -> dict[str, Any]:
        """Turns a position into the values that the model sees.

        Args:
            position: The unconstrained values, by site.

        Returns:
            The values of the latent, ``param`` and deterministic sites.
        """
        rng_key = fixed_key()
        if any(site.is_integrated_out for site in self.structure.sites):
            # Each position gets its own draw of the missing values.
            vector = self.layout.ravel(position).astype(jnp.float32)
            rng_key = jax.random.fold_in(rng_key, vector.view(jnp.uint32).sum(dtype=jnp.uint32))
        choose = constraining(self.params | position)
        trace = with_classes(partial(run, self.call, rng_key=rng_key), choose, rng_key, position)
        names = self.structure.names("latent", "param", "deterministic")
        return {name: trace[name]["value"] for name in names}

    def unconstrain(self, values: Mapping[str, Any]) -> Position:
        """Turns the model's own values into a position.

        Args:
            values: Constrained values by site. Only latent and ``param`` sites are read.

        Returns:
            The unconstrained values of those sites.
        """
        names = [name for name in self.structure.names("latent", "param") if name in values]
        own = constraining(self.params)
        trace = run(self.call, lambda s: values[s["name"]] if s["name"] in names else own(s))
        return {name: bijector(trace[name]).inv(trace[name]["value"]) for name in names}


@compiled_for_one_run
def _start(target: BaseTarget, rng_key: jax.Array) -> tuple[Position, Position]:
    """Starting values and step scales of the latent and ``param`` sites."""
    fitted = constraining(target.params | target.start.values)
    sites = [site for site in target.structure.sites if site.kind == "latent"]
    noise = noise_at_once({s.name: s.free_shape for s in sites if not s.is_scanned}, rng_key)

    def choose(site: Message) -> Any:
        if (
            site["type"] == "sample"
            and site["name"] in target.start.shifts.keys() - target.start.values.keys()
        ):
            dispersion = target.start.dispersion * target.start.gains.get(site["name"], 1)
            shift = target.start.shifts[site["name"]]
            return starting_value(site, rng_key, dispersion, shift, noise.get(site["name"]))
        return fitted(site)

    trace = run(target.call, choose, rng_key)
    values, scales, dtype = {}, {}, jnp.zeros(()).dtype
    for name in target.structure.names("latent", "param"):
        site = trace[name]
        value = bijector(site).inv(site["value"])
        if name in target.start.shuffled:
            key = subkey(rng_key, target.start.shuffled.index(name))
            value = jax.random.permutation(key, value.ravel()).reshape(value.shape)
        values[name] = value = jax.tree.map(lambda x: jnp.asarray(x, dtype), value)
        width = jnp.min(prior_scale(site["fn"])) if site["type"] == "sample" else jnp.inf
        gain = 2 * target.start.gains.get(name, 1)
        scales[name] = jax.tree.map(
            lambda x, w=width, g=gain: jnp.minimum(w, g * network_scale(x.shape)).astype(x.dtype),
            value,
        )
    return values, scales
