"""Drawing from a model's prior predictive, with or without its labels."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model.call import Arguments, Call
from numpyro_bnn._src.model.checks.data import check_data, check_integers, non_finite_error
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.handlers import unwrap_temper
from numpyro_bnn._src.model.sites import Site, Structure, fresh_draw, inspect_arguments
from numpyro_bnn._src.model.tracing import bijector, is_factor, run
from numpyro_bnn._src.model.weighting.missing import is_flat, kept_entries
from numpyro_bnn._src.options import as_key, check_count
from numpyro_bnn._src.posterior import Prediction
from numpyro_bnn._src.posterior.evaluation.forward import Forward
from numpyro_bnn._src.posterior.inputs.binding import choose_site
from numpyro_bnn._src.posterior.masks import SiteMask
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.types import Message, Model, Position

# Joint draws of a sparse GP's residuals take cubic time, so on more rows they are independent.
_MAX_JOINT_ROWS = 2000


def prior_predict(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    num_samples: int = 200,
    site: str | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> Prediction:
    """Draws from a model's prior predictive distribution.

    The weights are drawn one set at a time and are not kept. A ``param`` site has its initial
    value, and a ``factor`` has no effect.

    Args:
        model: A NumPyro model with proper priors.
        rng_key: A JAX key for the prior draws.
        *args: The model's arguments. The targets may be left out, and never affect the draws.
        num_samples: The number of prior draws. The default is 200.
        site: The site to predict. By default it is the observed site, or the last sample site if
            the model observes none.
        model_kwargs: The model's keyword arguments. By default there are none.

    Returns:
        A `Prediction`, whose ``means`` are the functions that the prior draws.
    """
    rng_key = as_key(rng_key)
    check_count("num_samples", num_samples)
    return bind_prior(model, args, model_kwargs, site).predict(rng_key, num_samples)


@dataclass(frozen=True)
class BoundPrior:
    """A model's prior on some inputs, seen at one site.

    Attributes:
        model: The model.
        call: The model with its inputs.
        structure: Its sites.
        site: The site that is drawn.
        observed: The sites that were given values.
        doubtful: Inputs with non-finite entries that the model might pass over.
    """

    model: Model
    call: Call
    structure: Structure
    site: Site
    observed: tuple[str, ...]
    doubtful: dict[str, np.ndarray]

    @cached_property
    def _data(self) -> tuple[np.ndarray | None, np.ndarray]:
        name, shape = self.site.name, self.site.shape
        if self.site.source and not self.site.masked:
            return np.asarray(self.call.data[self.site.source]), np.ones(shape, bool)
        if name not in self.observed and not self.site.masked:
            return None, np.ones(shape, bool)
        value, kept = jax.device_get(_value_and_mask(self.call, name))
        if not kept.any():
            raise ValueError(f"Every row of site {name!r} is masked. Pass some that are not.")
        if name not in self.observed:
            return None, kept
        counted = np.where(kept, value, value[kept].flat[0])
        if not np.isfinite(counted).all():
            raise non_finite_error(self.site.source or name, counted)
        if self.site.integers:
            check_integers("The observed value", counted, name, self.site.integers)
        return value, kept

    @property
    def labels(self) -> np.ndarray | None:
        """The site's observed value, if it has one."""
        return self._data[0]

    @property
    def kept(self) -> np.ndarray:
        """Which entries of the site's value no mask hides."""
        return self._data[1]

    def predict(self, rng_key: jax.Array, num_samples: int, call: Any = None) -> Prediction:
        """The mixture of the site's distributions under fresh prior draws.

        ``call`` is a pytree that runs the model's own call under some handler.
        """
        params_key, draw_key = split(rng_key, 2)
        names = self.structure.names("param")
        params = _initial_params(self.call, params_key, names) if names else {}
        forward = Forward(call or self.call, params, None, Layout((), ()), self.observed)
        if max(self.site.shape, default=0) <= _MAX_JOINT_ROWS:
            forward = replace(forward, noise="joint")
        name, nothing = self.site.name, np.zeros((num_samples, 0), np.float32)
        stacked = forward.distributions(nothing, draw_key, (name,))[name]
        prediction = Prediction(stacked, self.site, self.model)
        own = replace(forward, call=self.call, fresh=(*self.observed, name))
        prediction._mask = SiteMask.of(own, self.site, self.structure)
        if self.doubtful and np.isnan(prediction.means[:, self.kept]).any():
            raise non_finite_error(*next(iter(self.doubtful.items())))
        return prediction


def bind_prior(
    model: Model,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    site: str | None,
    *,
    any_site: bool = False,
) -> BoundPrior:
    """Checks a model and its arguments, and finds the site to draw, with no compile.

    With ``any_site``, a model that has several observed sites need not say which.
    """
    model = unwrap_temper(model, 1.0, "likelihood", None)[0]
    arguments = Arguments(model, args, kwargs)
    found = _classify_sites(arguments)
    observed = tuple(name for name, kind in found.items() if kind == "observed")
    outputs = [name for name in found if not name.endswith("_unobserved")]
    if site is not None:
        outputs = [name for name in outputs if name in (site, f"{site}_observed")]
    else:
        outputs = list(observed[-1:] if any_site else observed) or outputs[-1:]
    discrete = [name for name, kind in found.items() if kind == "discrete"]
    drawn = tuple(name for name in (*outputs, *discrete) if name not in observed)

    inspection = inspect_arguments(arguments, outputs=drawn)
    structure = inspection.structure
    for name, kind in found.items():
        if kind == "improper" and name not in outputs:
            raise ModelError(
                f"Site {name!r} has an improper prior, or one with no sampler, so the model has no "
                "prior draws. Give it a proper prior, such as a wide Normal."
            )
    doubtful = check_data(inspection)
    if site is not None and site not in found and site not in structure.names("deterministic"):
        valid = [*found, *structure.names("deterministic")]
        raise ValueError(f"`site` must be one of the model's sites {valid}; got {site!r}.")
    chosen = choose_site(structure, outputs[0] if len(outputs) == 1 else site)
    if site is None and not observed and not any_site:
        _require_rows(chosen, inspection.call, structure)
    if not (structure.names("latent") or structure.processes()) and set(discrete) <= {chosen.name}:
        raise ModelError(
            f"The model has no latent site before {chosen.name!r}, and so no prior to draw from. "
            "Give its `param` sites priors."
        )
    return BoundPrior(model, inspection.call, structure, chosen, observed, doubtful)


def _classify_sites(arguments: Arguments) -> dict[str, str]:
    """Labels each sample site "observed", "improper", "discrete" or "continuous", in order.

    If the model fails, these are the sites before the failure, which `inspect_arguments` explains.
    """
    found: dict[str, str] = {}

    def choose(site: Message) -> Any:
        if site["type"] != "sample" or is_factor(site):
            return None
        name, fn = site["name"], site["fn"]
        if site["is_observed"]:
            found[name] = "observed"
        if site["value"] is not None:
            return None
        found[name] = "discrete" if fn.support.is_discrete else "continuous"
        if is_flat(fn) and not name.endswith("_unobserved"):
            found[name] = "improper"
        try:
            return fresh_draw(site)
        except NotImplementedError:
            found[name] = "improper"
            return fn.support.feasible_like(jnp.zeros(site["kwargs"]["sample_shape"] + fn.shape()))

    def trace(call: Call) -> None:
        run(call, choose)

    for traced, raw in ((arguments.traceable, False), ((), False), ((), True)):
        with contextlib.suppress(Exception):  # The model's own code may raise anything.
            jax.eval_shape(trace, arguments.call(traced, raw=raw))
            break
    return found


def _require_rows(last: Site, call: Call, structure: Structure) -> None:
    """Refuses to take a weight for the output of a model whose likelihood is a factor."""
    lengths = {(len(array),) for array in call.data.values()}
    if structure.names("factor") and last.shape[:1] not in lengths:
        raise ValueError(
            f"The model has no observed site, and its last sample site {last.name!r} has no value "
            "for each row. Record its output with `numpyro.deterministic`, and name it in `site`."
        )


@compiled
def _initial_params(call: Call, rng_key: jax.Array, names: tuple[str, ...]) -> Position:
    trace = run(call, lambda _: None, rng_key)
    return {name: bijector(trace[name]).inv(trace[name]["value"]) for name in names}


@compiled
def _value_and_mask(call: Call, name: str) -> tuple[jax.Array, jax.Array]:
    site = run(call, lambda _: None)[name]
    value = jnp.asarray(site["value"])
    return value, kept_entries(site["fn"], value.shape)
