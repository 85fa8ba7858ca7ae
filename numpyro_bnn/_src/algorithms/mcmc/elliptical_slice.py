"""Elliptical slice sampling of any model.

A step moves the sites with Normal priors on an ellipse of their prior, then all the values on one
of a Student-t that warm-up fits to the posterior, and then a few of the other values singly.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from jax.typing import ArrayLike

from numpyro_bnn._src.algorithms.mcmc import ellipses, whitening
from numpyro_bnn._src.algorithms.mcmc.chains import Budget, run_chains
from numpyro_bnn._src.algorithms.mcmc.ellipses import Coordinates, Energy, Move
from numpyro_bnn._src.algorithms.mcmc.kernel import TargetKernel
from numpyro_bnn._src.algorithms.mcmc.record import ChainRecord
from numpyro_bnn._src.algorithms.mcmc.whitening import Window, times
from numpyro_bnn._src.algorithms.method import Algorithm, Method
from numpyro_bnn._src.algorithms.starts import Start, starting
from numpyro_bnn._src.curvature.descent import Descent, adam_init, descend
from numpyro_bnn._src.jaxpr.maps import hoisted
from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model.dependence import dependents, prior_scale_sites
from numpyro_bnn._src.model.target import Target, gradient_cost, require_latents
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Model, Position, Temper

_DENSE_UP_TO = 1024  # A dense Student-t costs the square of the size at each step.
_ADAM_STEPS = 300  # These bring a chain near a mode before the first window.
_WINDOW_ENDS = (0.03, 0.07, 0.13, 0.22, 0.36, 0.58, 1.0)  # Shares of warm-up, in growing windows.
_SHORTEST_WINDOW = 10  # In steps. A shorter one cannot fit the Student-t, and joins the next.
_SINGLES = 2  # The most values that a step moves singly, since each such move costs densities.

# The default length of a chain. The work is its steps times the cost of one.
_STEPS_PER_VALUE, _WORK, _MIN_STEPS, _MAX_STEPS = 500, 2e11, 1500, 20_000


class EllipticalState(NamedTuple):
    """The state of an elliptical slice chain.

    Attributes:
        diverging: Whether the last transition met a NaN density in the bulk of the posterior.
        num_evaluations: The mean number of densities that a step of the last transition computed.
        coordinates: The centre and the scale of the Student-t.
    """

    i: jax.Array
    z: Position
    potential_energy: jax.Array
    diverging: jax.Array
    num_evaluations: jax.Array
    coordinates: Coordinates
    window: Window
    rng_key: jax.Array


@dataclass(frozen=True)
class SliceSampler:
    """The `Sampler` under `EllipticalSlice`, which describes its options."""

    steps_per_sample: int = 10
    warm_start: bool = True

    stats = ("diverging", "potential_energy", "num_evaluations")

    def __post_init__(self) -> None:
        check_count("steps_per_sample", self.steps_per_sample)

    def init(
        self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int
    ) -> EllipticalState:
        layout, scales, zero = target.layout, target.step_scales(), jnp.zeros(())
        if self.warm_start and num_warmup:
            search = Descent(target, prior_scale_sites(target), scales, rng_key, _ADAM_STEPS)
            z = descend(search, z, adam_init(z), _ADAM_STEPS)[0]
        scales = scales | {site.name: 1.0 for site in target.structure.processes()}
        root = layout.ravel({name: jnp.full_like(x, scales[name]) for name, x in z.items()})
        if target.earlier is not None:
            root = jnp.sqrt(target.earlier.gaussian.variance())
        roots = root, 1 / root
        if layout.size <= _DENSE_UP_TO:
            roots = jnp.diag(root), jnp.diag(1 / root)
        coordinates, window = Coordinates(layout.ravel(z), *roots), whitening.empty_window(roots[0])
        return EllipticalState(
            jnp.zeros((), int), z, zero, zero > 0, zero, coordinates, window, rng_key
        )

    def step(
        self, target: Target, state: EllipticalState, i: jax.Array, num_warmup: int
    ) -> EllipticalState:
        is_due = jnp.any(i == _window_ends(num_warmup, self.steps_per_sample))
        coordinates, window = jax.lax.cond(
            is_due, _refit, lambda *x: x, state.coordinates, state.window
        )
        layout, names = target.layout, normal_sites(target)
        rng_key = subkey(state.rng_key, state.i + 1)
        energy_of_sites, under_prior = hoisted(target.energy, state.z), None
        if names:
            priors = hoisted(lambda z: ellipses.normal_priors(target, z, names), state.z)
            under_prior = partial(_under_prior, energy_of_sites, priors, layout)

        def energy(position: jax.Array) -> jax.Array:
            return energy_of_sites(layout.unravel(position))

        def observe(window: Window, position: jax.Array) -> Window:
            gradient = times(coordinates.root.T, jax.grad(energy)(position))
            seen = whitening.observe(window, coordinates.whiten(position), gradient)
            return optax.tree.where(jnp.isfinite(jnp.sum(gradient**2)), seen, window)

        def step(carry: tuple[Move, Window], j: jax.Array) -> tuple[tuple[Move, Window], None]:
            (move, window), key = carry, subkey(rng_key, j)
            if under_prior:
                move = under_prior(move, subkey(key, 0))
            indices = _indices(layout, names, subkey(key, 1))
            move = _under_student(energy, coordinates, indices, move, subkey(key, 2))
            window = jax.lax.cond(i < num_warmup, observe, lambda w, _: w, window, move.position)
            return (move, window), None

        first = Move.at(layout.ravel(state.z))
        (last, window), _ = jax.lax.scan(step, (first, window), jnp.arange(self.steps_per_sample))
        return state._replace(
            i=state.i + 1,
            z=layout.unravel(last.position),
            potential_energy=last.energy,
            diverging=last.met_nan,
            num_evaluations=last.evaluations / self.steps_per_sample,
            coordinates=coordinates,
            window=window,
        )


def normal_sites(target: Target) -> tuple[str, ...]:
    """The sites that move on their prior's ellipse.

    They are the GPs' if there are any, so that no kernel changes along it. Otherwise they are those
    with a Normal prior that no other latent site's prior reads. In `update` there are none.
    """
    if target.earlier is not None:
        return ()
    sites = [target.structure.by_name[name] for name in target.layout.names]
    if whitened := tuple(site.name for site in sites if site.process):
        return whitened
    families = dist.Normal, dist.MultivariateNormal
    names = tuple(site.name for site in sites if site.family in families and not site.masked)
    if not names or len(sites) == 1:
        return names
    readers = dependents(target)
    return tuple(name for name in names if set(readers[name]) & set(readers) == {name})


def _under_prior(
    energy: Callable[[Position], jax.Array],
    priors_at: Callable[[Position], ellipses.Priors],
    layout: Layout,
    move: Move,
    rng_key: jax.Array,
) -> Move:
    priors = priors_at(z := layout.unravel(move.position))
    part = layout.select(priors)
    given_the_rest = hoisted(lambda values: energy(z | part.unravel(values)), part.ravel(z))
    new = ellipses.prior_move(given_the_rest, part.ravel(z), part, priors, rng_key)
    return move.then(new._replace(position=layout.ravel(z | part.unravel(new.position))))


def _indices(layout: Layout, moved: tuple[str, ...], rng_key: jax.Array) -> jax.Array:
    """-1 for all the values, and then a few single ones: a random one of a random other site."""
    parts = [x for name, x in layout.slices.items() if name not in moved and x.stop > x.start]
    starts, sizes = np.array([x.start for x in parts]), np.array([x.stop - x.start for x in parts])
    if not parts:
        return jnp.array([-1])
    sites, places = jax.random.bits(rng_key, (2, min(sizes.sum(), _SINGLES)), jnp.uint32) >> 1
    sites, places = sites.astype(int) % len(parts), places.astype(int)
    return jnp.append(-1, jnp.asarray(starts)[sites] + places % jnp.asarray(sizes)[sites])


def _under_student(
    energy: Energy, coordinates: Coordinates, indices: jax.Array, move: Move, rng_key: jax.Array
) -> Move:
    def each(j: jax.Array, old: Move) -> Move:
        new = ellipses.student_move(
            energy, old.position, coordinates, indices[j], subkey(rng_key, j)
        )
        return old.then(new)

    return jax.lax.fori_loop(0, len(indices), each, move)


def _window_ends(num_warmup: int, steps_each: int) -> np.ndarray:
    """The transitions before which the Student-t is fitted anew."""
    ends = [0]
    for share in _WINDOW_ENDS:
        if (round(share * num_warmup) - ends[-1]) * steps_each >= _SHORTEST_WINDOW:
            ends.append(round(share * num_warmup))
    return np.array(ends[1:], int)


def _refit(old: Coordinates, window: Window) -> tuple[Coordinates, Window]:
    """The coordinates that a window gives. They whiten a Gaussian target exactly."""
    root = whitening.whiten(old.root, window)[0]
    inverse = jnp.linalg.inv(root) if root.ndim == 2 else 1 / root
    offset, gradient = window.sums / window.length
    newton = times(root, times(root.T, times(old.inverse.T, gradient)))
    new = Coordinates(old.center + times(old.root, offset) - newton, root, inverse)
    is_sound = jnp.isfinite(new.center.sum() + root.sum() + inverse.sum())
    return optax.tree.where(is_sound, new, old), whitening.empty_window(root)


@dataclass(frozen=True, eq=False, kw_only=True)
class SliceRecord(ChainRecord):
    """The record of elliptical slice sampling, whose only divergence is a density that is NaN."""

    methods = ("elliptical_slice",)
    statistic = "num_evaluations"

    def explain_divergences(self, posterior: Posterior) -> tuple[str, str]:
        return (
            "met a NaN density close to the draws, which counted as zero",
            "Give the sites priors whose supports keep the density defined. If the posterior is "
            "meant to end there, make its log density minus infinity beyond.",
        )


def elliptical_slice(
    *,
    num_steps: int | None = None,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    warm_start: bool = SliceSampler.warm_start,
    start: Start = None,
) -> Method:
    """Elliptical slice sampling, for latent Gaussian models such as those of `gp.latent`.

    It has no step size and rejects no move. Sites with Normal priors move on ellipses drawn from
    their prior. All the sites also move on ellipses drawn from a Student-t distribution that
    warm-up fits, so the sampler works on other models too. It uses all the data at each step, and
    takes gradients only during warm-up.

    Args:
        num_steps: The number of steps of each chain, warm-up included. The default is 500 for each
            latent value, kept between 1,500 and 20,000, and lower in that range if steps are
            costly.
        num_chains: The number of chains. The default is 4. R-hat needs several to notice a missed
            mode.
        num_warmup: How many of the steps are warm-up, in which the sampler tunes itself. The
            default is half of them.
        num_samples: About how many evenly spaced draws each chain keeps. The default is 500, or
            fewer if all the draws together would exceed 256 MB.
        warm_start: Whether warm-up begins by moving towards a mode with Adam. The default is True.
        start: Where the chains begin: a point estimate, a Gaussian posterior (its mean is used), a
            dict of values for some sites, or ``"init"`` for a module's own. By default that is
            where the model's sites start, which for most is at random.

    Returns:
        A method for `fit`, whose posterior holds `Draws`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 100)
        >>> method = bnn.methods.elliptical_slice(num_chains=2)
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> print(f"{posterior.sample(key, 1000)['slope'].mean():.1f}")
        2.0

    References:
        Murray, Adams and MacKay (2010), *Elliptical slice sampling*.

        Nishihara, Murray and Adams (2014), *Parallel MCMC with generalized elliptical slice
        sampling*.
    """
    name, budget = "elliptical_slice", Budget(num_steps, num_chains, num_warmup, num_samples)

    def run(target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
        require_latents(target, f"`{name}`")
        size, has_fixed_kernels = target.layout.size, normal_sites(target) == target.layout.names
        cost = size * target.num_observations if has_fixed_kernels else gradient_cost(target)
        steps = int(np.clip(min(_STEPS_PER_VALUE * size, _WORK / cost), _MIN_STEPS, _MAX_STEPS))
        schedule = budget.thinned(target, steps)
        sampler = SliceSampler(schedule.steps_per_sample, warm_start)
        return run_chains(name, sampler, schedule, target, rng_key, runner)

    return starting(Method(name, Algorithm(run), full_batch=True), start)


class EllipticalSlice(TargetKernel):
    """Elliptical slice sampling, as a kernel for NumPyro's ``MCMC``.

    It is the sampler of `methods.elliptical_slice`, which has no step size and rejects no move. It
    is designed for latent Gaussian models, such as those of `gp.latent`, but works on others too.

    Args:
        model: A NumPyro model.
        steps_per_sample: How many steps make one iteration of ``MCMC``, which keeps only the last
            of them. The default is 10.
        warm_start: Whether warm-up begins by moving towards a mode with Adam. The default is True.
        temperature: The temperature T. The default, 1, gives the ordinary posterior.
        temper: What T applies to. The default, "likelihood", targets ``p(D|w)^(1/T) p(w)``, and
            "posterior" targets ``(p(D|w) p(w))^(1/T)``.
        likelihood: The names of the sites that make up the likelihood. By default they are the
            observed sites.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> from numpyro.infer import MCMC
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> x = jnp.linspace(-1, 1, 100)
        >>> kernel = bnn.mcmc.EllipticalSlice(model)
        >>> mcmc = MCMC(kernel, num_warmup=100, num_samples=100, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), x, 2 * x)
        >>> print(f"{mcmc.get_samples()['slope'].mean():.1f}")
        2.0

    References:
        Murray, Adams and MacKay (2010), *Elliptical slice sampling*.

        Nishihara, Murray and Adams (2014), *Parallel MCMC with generalized elliptical slice
        sampling*.
    """

    method = "elliptical_slice"

    def __init__(
        self,
        model: Model,
        *,
        steps_per_sample: int = SliceSampler.steps_per_sample,
        warm_start: bool = SliceSampler.warm_start,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        sampler = SliceSampler(steps_per_sample, warm_start)
        super().__init__(model, sampler, temperature, temper, likelihood)

    def get_diagnostics_str(self, state: EllipticalState) -> str:
        return f"{state.num_evaluations:.1f} densities a step. energy={state.potential_energy:.4g}"
