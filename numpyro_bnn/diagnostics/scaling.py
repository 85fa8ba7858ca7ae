"""`scale_prior`, and the choice of the sites that it rescales."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_bnn import handlers
from numpyro_bnn.core.encoding import EncodedModel
from numpyro_bnn.core.families import unwrap
from numpyro_bnn.core.jaxprs import depends_on
from numpyro_bnn.core.options import check_positive
from numpyro_bnn.core.rescaled import Rescaled, RescaledEncoded, widened
from numpyro_bnn.core.sites import ModelError
from numpyro_bnn.core.tempering import as_names
from numpyro_bnn.core.tracing import Message, Trace, run
from numpyro_bnn.core.types import Model
from numpyro_bnn.diagnostics.prior_draws import BoundPrior, bind_prior


def scale_prior(
    model: Model,
    alpha: Any,
    *args: Any,
    scaled_sites: str | Iterable[str] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> Model:
    """The model with ``alpha`` times the scale in the prior of each weight and bias.

    For a network under ``nn.priors.Gaussian(s)`` that is the prior ``Gaussian(alpha * s)``.

    Args:
        model: A NumPyro model.
        alpha: The factor, as from `choose_scale`.
        *args: The model's arguments, which are needed to find its sites and are not kept.
        scaled_sites: The latent sites to rescale. By default, each one with a location-scale prior
            on the real line, unless it sets nothing but other sites' scales. So the prior of the
            noise stays as it is, even one on its logarithm.
        model_kwargs: The model's keyword arguments.

    Returns:
        A NumPyro model with the same arguments and sites.

    Example:
        ``fit(scale_prior(model, choose_scale(model, key, x, y), x, y), key, x, y)``
    """
    check_positive("alpha", alpha)
    prior = bind_prior(model, args, model_kwargs, None, any_site=True)
    wrapper = RescaledEncoded if isinstance(prior.model, EncodedModel) else Rescaled
    factor = alpha if isinstance(alpha, jax.core.Tracer) else float(alpha)
    scaled = wrapper(prior.model, factor, sites_to_scale(prior, scaled_sites))
    if isinstance(model, handlers.temper):
        return handlers.temper(scaled, model.temperature, model.temper, likelihood=model.likelihood)
    return scaled


def sites_to_scale(prior: BoundPrior, named: str | Iterable[str] | None) -> tuple[str, ...]:
    """The sites that the user names, or else the location-scale sites that move some mean."""
    eligible: list[str] = []

    def survey() -> None:
        trace = _trace(prior, {})
        # Scaling a GP's whitened values would leave its variance at new inputs as it was.
        whitened = {site.name for site in prior.structure.processes("latent", "sparse")}
        latent = [name for name in prior.structure.names("latent") if name not in whitened]
        eligible.extend(n for n in latent if widened(unwrap(trace[n]["fn"]), 1.0) is not None)

    jax.eval_shape(survey)
    chosen = as_names(named)
    if chosen is not None and not (chosen and set(chosen) <= set(eligible)):
        raise ValueError(
            f"`scaled_sites` must name latent sites with location-scale priors, from {eligible}; "
            f"got {list(chosen)}."
        )
    if chosen is None:
        shapes = {name: prior.structure.by_name[name].shape for name in eligible}
        chosen = _moving_a_mean(
            prior, {n: jax.ShapeDtypeStruct(s, jnp.result_type(float)) for n, s in shapes.items()}
        )
    if not chosen:
        remedy = f"Name some of {eligible} in `scaled_sites`." if eligible else "Give it one."
        raise ModelError(
            "No latent site has a Normal or other location-scale prior and moves the model's "
            f"mean, so there is nothing to rescale. {remedy}"
        )
    return tuple(name for name in eligible if name in chosen)


def _moving_a_mean(prior: BoundPrior, shapes: dict[str, Any]) -> tuple[str, ...]:
    def locations(values: dict[str, Any]) -> list[Any]:
        sites = [site for site in _trace(prior, values).values() if site["type"] == "sample"]
        return [_location(unwrap(site["fn"])) for site in sites]

    return tuple(name for name, shape in shapes.items() if depends_on(locations, {name: shape}))


def _location(base: Any) -> Any:
    """A distribution's location, or all its parameters if it has none."""
    return base.loc if hasattr(base, "loc") else jax.tree.leaves(base)


def _trace(prior: BoundPrior, values: dict[str, Any]) -> Trace:
    """An abstract run, in which a site that is not among ``values`` depends on no other."""

    def choose(site: Message) -> Any:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        fn = site["fn"]
        blank = jnp.ones(site["kwargs"]["sample_shape"] + fn.shape(), int)
        return values.get(site["name"], blank if fn.support.is_discrete else blank.astype(float))

    return run(prior.call, choose)
