"""The methods that start from a mode."""

import jax
import numpy as np

from numpyro_bnn.core.dependence import prior_scale_sites
from numpyro_bnn.core.descent import LEARNING_RATE
from numpyro_bnn.core.loop import progress
from numpyro_bnn.core.options import check_count, check_positive
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Position
from numpyro_bnn.curvature import laplace as curvature
from numpyro_bnn.curvature.mode import Search, default_num_steps
from numpyro_bnn.curvature.precision import StructureName
from numpyro_bnn.methods.method import Method
from numpyro_bnn.posterior import Draws, Posterior
from numpyro_bnn.posterior.stock import approximation_fields


def map_estimate(*, num_steps: int | None = None, learning_rate: float = LEARNING_RATE) -> Method:
    """The mode of the density in the model's own coordinates.

    A site that sets the width of another's prior has no useful joint mode, and is set by the
    evidence instead.

    Args:
        num_steps: Adam's steps: by default 20 epochs, and at least 2,000. Where all the data is
            affordable, up to a quarter as many steps of L-BFGS follow.
        learning_rate: Adam's, relative to each site's scale.
    """
    _check(num_steps, learning_rate)

    def run(target: Target, rng_key: jax.Array, progress_bar: bool) -> Posterior:
        search = Search(target, False, num_steps or default_num_steps(target), learning_rate)
        descent_key, evidence_key = jax.random.split(rng_key)
        held = prior_scale_sites(target)
        point, history = _descend(search, descent_key, held, "map", progress_bar)
        point, details = curvature.map_estimate(search, evidence_key, point, held)
        return Posterior(
            target.with_params(point),
            Draws(target.layout.ravel(point)[None, None]),
            method="map",
            kind="point",
            history=history,
            details=details,
        )

    return Method("map", run)


def laplace(
    structure: StructureName | None = None,
    *,
    num_steps: int | None = None,
    learning_rate: float = LEARNING_RATE,
) -> Method:
    """The Gauss-Newton Laplace approximation in unconstrained space, with its log evidence.

    Positive sites, and sites that set the width of a prior, are centred where the evidence is
    highest and not at the joint mode.

    Args:
        structure: "dense" or "diag". By default dense, for up to 5,000 values.
        num_steps: As for `map_estimate`.
        learning_rate: As for `map_estimate`.
    """
    curvature.check_structure(structure)
    _check(num_steps, learning_rate)

    def run(target: Target, rng_key: jax.Array, progress_bar: bool) -> Posterior:
        target.require_latents("Laplace")
        chosen = curvature.choose_structure(target, structure)
        search = Search(target, True, num_steps or default_num_steps(target), learning_rate)
        descent_key, evidence_key = jax.random.split(rng_key)
        held = prior_scale_sites(target)
        point, history = _descend(search, descent_key, held, "laplace", progress_bar)
        fitted = curvature.laplace(search, evidence_key, point, chosen)
        return Posterior(**approximation_fields(fitted), history=history)

    return Method("laplace", run)


def _check(num_steps: int | None, learning_rate: float) -> None:
    check_count("num_steps", num_steps, optional=True)
    check_positive("learning_rate", learning_rate)


def _descend(
    search: Search, rng_key: jax.Array, held: tuple[str, ...], name: str, progress_bar: bool
) -> tuple[Position, np.ndarray]:
    init_key, descent_key = jax.random.split(rng_key)
    start = search.target.params | search.target.init(init_key)
    with progress(search.num_steps, name, progress_bar) as bar:
        return search.descend(descent_key, start, held, bar)
