"""Subspace inference."""

from dataclasses import replace
from typing import Literal, get_args

import jax
import numpy as np

from numpyro_bnn._src.algorithms.averaging.mode_connectivity import Curve, fit_bend, point_at
from numpyro_bnn._src.algorithms.averaging.swag import check_sgd, run_sgd
from numpyro_bnn._src.algorithms.laplace.map import refine_mode
from numpyro_bnn._src.algorithms.mcmc.mclmc import MCLMC_COST, mclmc
from numpyro_bnn._src.algorithms.mcmc.nuts import NUTS_COST, nuts
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.sghmc import sghmc
from numpyro_bnn._src.algorithms.method import Algorithm, Method, check_method
from numpyro_bnn._src.algorithms.starts import Start, check_start, descend
from numpyro_bnn._src.curvature import matrices, spectrum
from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.curvature.mode import Search, default_num_steps
from numpyro_bnn._src.curvature.structured import prior_precision
from numpyro_bnn._src.distributions import Draws
from numpyro_bnn._src.model.dependence import fixed_starts
from numpyro_bnn._src.model.derived import holdout
from numpyro_bnn._src.model.derived.subspace import restrict
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.minibatches import for_mesh, try_minibatched
from numpyro_bnn._src.model.target import Target, gradient_cost, require_latents
from numpyro_bnn._src.options import check_choice, check_count, check_positive
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.record import Record
from numpyro_bnn._src.runtime.interrupts import concluding
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Position

Directions = Literal["pca", "random", "curve", "curvature"]

_MIN_SNAPSHOTS = 20  # For "pca": as many as `swag` keeps by default.
_BATCH_SIZE = 256  # For SGHMC, if the fit has none.
_DRAWS = 1000  # From an inner method that gives a distribution and not draws.
_NUMBERS_KEPT = 2**26  # Draws times values. Beyond it the draws are thinned, to bound their memory.
# Relative lengths below which a direction is left out, or refused, as mere rounding.
_LEAST_COMPONENT, _LEAST_BEND, _LEAST_DISTANCE = 1e-7, 1e-6, 1e-3


def subspace(
    directions: Directions | Curve = "pca",
    *,
    rank: int = 10,
    sampler: Method | None = None,
    prior_scale: float | None = None,
    num_steps: int | None = None,
    start: Start = None,
) -> Method:
    """Subspace inference: runs a sampler along only a few directions through a fit.

    Use it to sample a network that is too large for a sampler over all of its weights. All other
    directions have no variance, so at temperature 1 the predictions may be nearly as confident as
    those of the mode. Choose a higher temperature on held-out data.

    Args:
        directions: How the directions are chosen. The default, ``"pca"``, takes the principal
            components of the iterates of `swag`. ``"curvature"`` takes the directions that the
            data determines best, and ``"random"`` takes random ones. ``"curve"`` finds two modes
            and takes the plane of a curve between them. You can also pass a `diagnostics.Curve`.
        rank: The number of directions. The default is 10. A curve always has two.
        sampler: The method that runs in the subspace. The default is `nuts`, `mclmc` or `sghmc`,
            depending on the cost of a gradient.
        prior_scale: By default the model's own prior applies, so that the target is the posterior
            conditioned on lying in the subspace. If you pass a number, each coordinate instead has
            a normal prior with that standard deviation, in units of its direction's length.
        num_steps: The number of steps of each search that finds the subspace. The default is that
            of `swag` for ``"pca"``, and otherwise that of `map_estimate`.
        start: A fit to use in place of the first search for a mode: a point estimate, a Gaussian
            posterior (its mean is used), or a dict of values by site. The subspace lies around it,
            or it is one end of the curve. The default is None.

    Returns:
        A method for `fit`, whose posterior holds draws of all the model's latent values.

    Examples:
        The draws of five weights vary in only two directions.

        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     w = numpyro.sample("w", dist.Normal(0, 1).expand([5]).to_event(1))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)
        >>> key, x = jax.random.key(0), np.random.default_rng(0).normal(size=(64, 5))
        >>> method = bnn.methods.subspace("curvature", rank=2)
        >>> posterior = bnn.fit(model, key, x, x.sum(1), method=method, progress_bar=False)
        >>> w = np.asarray(posterior.sample(key, 100)["w"])
        >>> print(w.shape, np.linalg.matrix_rank(w - w[0], tol=1e-3))
        (100, 5) 2

    References:
        Izmailov, Maddox, Kirichenko, Garipov, Vetrov and Wilson, "Subspace Inference for Bayesian
        Deep Learning", UAI 2019.
    """
    if not isinstance(directions, Curve):
        check_choice("directions", directions, get_args(Directions))
    check_count("rank", rank)
    check_method(sampler)
    check_positive("prior_scale", prior_scale, optional=True)
    check_count("num_steps", num_steps, optional=True)
    check_start(start)
    snapshots = max(2 * rank, _MIN_SNAPSHOTS)
    label = directions if isinstance(directions, str) else "curve"
    if directions == "pca":
        check_sgd(num_steps, snapshots, None, start)

    def run(target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
        require_latents(target, "Subspace inference")
        basis_key, sampler_key = jax.random.split(rng_key)
        if isinstance(directions, Curve):
            holdout.require_shared_sites(target, directions.target)
            point, basis = _plane(target, directions.start, directions.bend, directions.end)
        elif directions == "pca":
            fitted, moments, *_ = run_sgd(
                target, basis_key, runner, num_steps, snapshots, None, start
            )
            point = fitted.params | target.layout.unravel(moments.origin + moments.mean)
            _, lengths, axes = np.linalg.svd(moments.deviations, full_matrices=False)
            basis = (lengths[:, None] * axes)[lengths > _LEAST_COMPONENT * lengths[0]][:rank]
        else:
            point, basis = _around_modes(
                target, basis_key, runner, directions, rank, num_steps, start
            )
        point, basis = runner.kept(label, (point, basis), (target, rng_key, rank, num_steps))
        target, center = target.with_params(point), np.asarray(target.layout.ravel(point))
        method, batched = (sampler, target) if sampler else _default_sampler(target)
        width = None if prior_scale is None else float(prior_scale)
        restricted = restrict(batched, center, basis, width, method.full_batch)
        restricted = for_mesh(restricted, runner.mesh)
        return concluding(
            lambda: method.run(restricted, sampler_key, runner),
            lambda inner: _lifted(target, inner, center, basis, label, sampler_key),
            Posterior,
        )

    return Method("subspace", Algorithm(run))


def _default_sampler(target: Target) -> tuple[Method, Target]:
    cost = gradient_cost(target)
    if cost <= NUTS_COST:
        return nuts(), target
    if cost <= MCLMC_COST:
        return mclmc(num_steps=2000, num_chains=4), target
    batched = target if target.batching else try_minibatched(target, _BATCH_SIZE)
    return sghmc(num_steps=5000, num_chains=2), batched


def _around_modes(
    target: Target,
    rng_key: jax.Array,
    runner: Runner,
    directions: str,
    rank: int,
    num_steps: int | None,
    start: Start,
) -> tuple[Position, np.ndarray]:
    """The centre and the directions, for each choice that begins with a search for a mode."""
    search = Search(target, False, num_steps or default_num_steps(target), runner=runner)
    first = search if start is None else replace(search, num_steps=0)
    layout, keys = target.layout, jax.random.split(rng_key, 3)
    searches = (start is None) + 2 * (directions == "curve")
    with runner.stage("subspace", searches * search.num_steps) as stage:
        point = refine_mode(first, keys[0], descend(first, keys[0], start, stage)[0])[0]
        if directions == "curve":
            other = replace(search, target=target.with_start(shuffled=fixed_starts(target)))
            end = refine_mode(search, keys[1], descend(other, keys[1], None, stage)[0])[0]
            point, end = stage.kept("ends", (point, end), (target, rng_key, num_steps))
            bend = fit_bend(search, keys[2], point, end, stage)[0]
            return _plane(target, point, bend, end)
    if directions == "random":
        scales = jax.device_get(target.step_scales())
        units = np.asarray(
            layout.ravel({n: np.full_like(point[n], scales[n]) for n in layout.names})
        )
        rng = np.random.default_rng(np.asarray(jax.random.key_data(keys[1])))
        return point, units * np.linalg.qr(rng.normal(size=(layout.size, rank)))[0].T
    local = Local(matrices.with_rows(target), point, layout)
    scale = prior_precision(local)[0] ** -0.5
    values, vectors = spectrum.eigenpairs(local, scale, rank, with_rest=False)
    if not np.isfinite(values).all():
        raise ModelError("The curvature is not finite at the mode found. Standardise the inputs.")
    return point, scale * vectors[:rank] / np.sqrt(1 + values[:rank, None].clip(min=0))


def _plane(target: Target, *corners: Position) -> tuple[Position, np.ndarray]:
    """The middle of a curve, and two orthogonal directions that reach its ends from there."""
    start, bend, end = (np.asarray(target.layout.ravel(corner), float) for corner in corners)
    line, rise = (end - start) / 2, (bend - (start + end) / 2) / 2
    if not np.linalg.norm(line) > _LEAST_DISTANCE * np.linalg.norm(start):
        raise ModelError(
            'The two modes coincide, so no curve joins them. Use "pca" or "curvature".'
        )
    rise -= line * (rise @ line) / (line @ line)
    is_bent = np.linalg.norm(rise) > _LEAST_BEND * np.linalg.norm(line)
    first, middle, last = corners
    return point_at(first, middle, last, 0.5), np.stack([line, rise][: 1 + is_bent])


def _lifted(
    target: Target,
    inner: Posterior,
    center: np.ndarray,
    basis: np.ndarray,
    label: str,
    rng_key: jax.Array,
) -> Posterior:
    """The draws as latent values, thinned if they are too many to hold."""
    fitted, stats, record = inner.distribution, inner.sample_stats, inner.record
    # Other checks than those of chains would take the subspace for the whole space.
    if not (isinstance(fitted, Draws) and record.is_chain):
        record = Record.from_details(record.details)
    if not isinstance(fitted, Draws):
        fitted = Draws(np.asarray(fitted.sample(rng_key, _DRAWS))[None])
    z = fitted.values
    kept = np.arange(0, z.shape[1], -(-z[..., 0].size * len(center) // _NUMBERS_KEPT))
    events = {n: np.maximum.reduceat(x, kept, axis=1) for n, x in stats.items() if x.dtype == bool}
    values = z[:, kept] @ basis.astype(center.dtype)
    values += center
    return Posterior(
        target,
        Draws(values),
        method=f"subspace ({label}, rank {len(basis)}) by {inner.method}",
        history=inner.history,
        sample_stats={name: x[:, kept] for name, x in stats.items()} | events,
        record=replace(record, subspace_rank=len(basis)),
    )
