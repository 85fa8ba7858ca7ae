"""Running a sampler's chains for `fit`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.algorithms.mcmc.sampler import Sampler, State, init_chains, step_chains
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.params import fit_params
from numpyro_bnn._src.algorithms.method import Algorithm, Method, Snapshot
from numpyro_bnn._src.algorithms.spread import spread
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.model.target import Target, require_latents
from numpyro_bnn._src.options import check_count, check_memory
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.from_numpyro import chain_fields
from numpyro_bnn._src.runtime import backend
from numpyro_bnn._src.runtime.checkpoint import concatenate
from numpyro_bnn._src.runtime.interrupts import concluding
from numpyro_bnn._src.runtime.loop import iterate_each
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.runtime.runner import Runner

_VALUES_KEPT = 2**26  # By default the draws of all the chains take at most 256 MB in float32,
_MIN_DRAWS, _MAX_DRAWS = 10, 500  # unless a chain would then keep too few to be of use.
# Closer draws of a large model are nearly the same, and take longer to store than to make.
_LARGE, _STEPS_APART = 10_000, 20

#: The positions by chain and draw, and each statistic likewise.
Trace = tuple[np.ndarray, dict[str, np.ndarray]]
#: Makes the arguments of `Posterior` from a target and the two parts of a `Trace`.
Fields = Callable[[Target, np.ndarray, Mapping[str, np.ndarray]], dict[str, Any]]


class Schedule(NamedTuple):
    """How many chains run, for how many transitions, and how many steps make a transition.

    Attributes:
        num_tuned: What the sampler is told of the length of warm-up, if that is not ``num_warmup``.
    """

    num_chains: int
    num_warmup: int
    num_draws: int
    steps_per_sample: int = 1
    num_tuned: int | None = None


@dataclass(frozen=True)
class Budget:
    """The options that set the size of a run, as the factories describe them."""

    num_steps: int | None
    num_chains: int
    num_warmup: int | None
    num_samples: int | None = None

    def __post_init__(self) -> None:
        check_count("num_steps", self.num_steps, optional=True)
        check_count("num_chains", self.num_chains)
        check_count("num_warmup", self.num_warmup, 0, optional=True)
        check_count("num_samples", self.num_samples, optional=True)
        if self.num_steps and (self.num_warmup or 0) >= self.num_steps:
            raise ValueError(
                f"`num_steps` ({self.num_steps}) includes the warm-up, so it must exceed "
                f"`num_warmup` ({self.num_warmup})."
            )

    def unthinned(self) -> Schedule:
        """The schedule that keeps every step after warm-up. It needs ``num_steps``."""
        check_count("num_steps", self.num_steps)
        return Schedule(self.num_chains, *self._split(0))

    def thinned(self, target: Target, default_steps: int) -> Schedule:
        """The schedule that keeps about ``num_samples`` evenly spaced draws."""
        warmup, sampling = self._split(default_steps)
        affordable = _VALUES_KEPT // (target.layout.size * self.num_chains)
        kept = self.num_samples or int(np.clip(affordable, _MIN_DRAWS, _MAX_DRAWS))
        each = max(sampling // kept, 1)
        if self.num_samples is None and target.layout.size > _LARGE:
            each = max(each, min(_STEPS_APART, sampling // _MIN_DRAWS))
        return Schedule(self.num_chains, -(-warmup // each), sampling // each, each)

    def _split(self, default_steps: int) -> tuple[int, int]:
        total = self.num_steps or max(default_steps, 2 * (self.num_warmup or 0))
        warmup = total // 2 if self.num_warmup is None else self.num_warmup
        return int(warmup), int(total - warmup)


def sampler_method(
    name: str,
    sampler: Sampler,
    *,
    num_steps: int = 1000,
    num_chains: int = 4,
    num_warmup: int | None = None,
    full_batch: bool = True,
    start: Start = None,
) -> Method:
    """Turns a `Sampler` into a method for `fit`, which keeps every transition after warm-up.

    The method fits any ``param`` sites, gives each chain its own start and key, and runs the chains
    in a compiled loop that honours the ``progress_bar``, ``mesh`` and ``checkpoint`` of `fit`. Its
    posterior works with `diagnose`, `to_arviz` and `save`. The guide to extending has an example.

    Args:
        name: The name of the method, which becomes ``Posterior.method``.
        sampler: The definition of the chain.
        num_steps: The number of transitions of each chain, warm-up included. The default is 1,000.
        num_chains: The number of chains. The default is 4.
        num_warmup: How many of the transitions are warm-up. The default is half of them.
        full_batch: Whether the sampler needs all the data at each step, which is the default. Pass
            False if it takes its minibatches from `Target.draw_batch`.
        start: Where the chains begin: a point estimate, a Gaussian posterior (its mean is used), a
            dict of values for some sites, or ``"init"`` for a module's own. By default that is
            where the model's sites start, which for most is at random.

    Returns:
        A method for `fit`.
    """
    if isinstance(sampler, type) or not all(hasattr(sampler, x) for x in ("stats", "init", "step")):
        raise ValueError(
            f"`sampler` must be an instance that has `stats`, `init` and `step`; got {sampler!r}."
        )
    schedule = Budget(num_steps, num_chains, num_warmup).unthinned()

    def run(target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
        require_latents(target, f"`{name}`")
        return run_chains(name, sampler, schedule, target, rng_key, runner)

    return starting(Method(name, Algorithm(run), full_batch=full_batch), start)


def _transition(
    context: tuple[Sampler[State], Target, int], state: State
) -> tuple[State, tuple[jax.Array, dict[str, jax.Array]]]:
    sampler, target, num_warmup = context
    state = step_chains(sampler, target, state, num_warmup)
    ravel = jax.vmap(target.layout.ravel) if state.i.ndim else target.layout.ravel
    return state, (ravel(state.z), {name: attrgetter(name)(state) for name in sampler.stats})


def run_chains(
    name: str,
    sampler: Sampler,
    schedule: Schedule,
    target: Target,
    rng_key: jax.Array,
    runner: Runner,
    posterior_fields: Fields = chain_fields,
    fits_params: bool = True,
) -> Posterior:
    """Runs the chains of a schedule, and gathers their draws in a posterior."""
    num_chains, num_warmup, num_draws, steps_each = map(int, schedule[:4])
    num_tuned, size = schedule.num_tuned or num_warmup, target.layout.size
    if runner.folder is None:
        what = f"{num_chains} x {num_draws:,} draws of {size:,} values"
        remedy = "Keep fewer draws or chains, or keep them on disk with `checkpoint`."
        check_memory(8.0 * num_chains * num_draws * size, what, remedy)
    params_key, init_key, chain_key = split(rng_key, 3)
    target = fit_params(target, params_key, runner) if fits_params else target
    starts = [target.init(key) for key in split(init_key, num_chains)]
    keys, count = split(chain_key, num_chains), num_warmup + num_draws
    groups = np.array_split(range(num_chains), min(runner.width("chains"), num_chains))
    is_vectorized = backend.vectorizes_chains()

    def run_group(number: int, own: Runner) -> Trace:
        chosen = groups[number]
        if is_vectorized:
            stacked = jax.tree.map(lambda *xs: np.stack(xs), *(starts[i] for i in chosen))
            own_keys = jnp.stack([keys[i] for i in chosen])
            states = [init_chains(sampler, target, own_keys, stacked, num_tuned)]
        else:
            states = [init_chains(sampler, target, keys[i], starts[i], num_tuned) for i in chosen]
        context, each = (sampler, target, num_tuned), steps_each * len(chosen) // len(states)
        options: dict[str, Any] = {"skip": num_warmup, "steps_each": each}
        if len(groups) == 1:
            options["so_far"] = lambda found: Snapshot(posterior_of([trace_of(found)]))
        return concluding(
            lambda: iterate_each(_transition, context, states, count, own, **options), trace_of
        )

    def trace_of(found: Any) -> Trace:
        return jax.tree.map(_by_chain, found[1]) if is_vectorized else found[1]

    def posterior_of(parts: list[Trace]) -> Posterior:
        length = min(values.shape[1] for values, _ in parts)

        def join(*groups: np.ndarray) -> np.ndarray:
            return concatenate([x[:, :length] for x in groups], runner.path("joined.npy"))

        trace = jax.tree.map(join, *parts)
        return Posterior(**posterior_fields(target, *trace), method=name)

    total = num_chains * count * steps_each
    with runner.stage(name, total) as stage, backend.one_blas_thread(num_chains > 1):
        return concluding(
            lambda: spread("chains", run_group, len(groups), target, stage), posterior_of
        )


def _by_chain(records: np.ndarray) -> np.ndarray:
    return records[0].swapaxes(0, 1)
