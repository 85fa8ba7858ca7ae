"""What the `mask` and `scale` handlers do to the Jacobian of a constrained site.

NumPyro adds that Jacobian as a factor beside its site. So those handlers apply to it, while a
distribution's own ``.mask`` does not. A factor of 1, sent the same way, shows what they do.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_bnn._src.model.families import draw, is_real, mask_of
from numpyro_bnn._src.types import Message

UNOBSERVED = "_unobserved"  # Ends the name of the latent site that ``obs_mask`` adds.
_OWNER = "jacobian_of"


def with_jacobians(choose: Callable[[Message], Any]) -> Callable[[Message], Any]:
    """``choose``, which also sends that factor for each latent site that needs one.

    It draws the missing values of ``obs_mask`` that ``choose`` leaves open, and the sites that
    are to be enumerated. No derivative goes through them, since some samplers have no second one.
    """

    def chosen(site: Message) -> Any:
        value = choose(site)
        if site["type"] != "sample" or site["is_observed"]:
            return value
        name, fn = site["name"], site["fn"]
        if value is None:
            is_missing = site["value"] is None and name.endswith(UNOBSERVED)
            site["is_drawn"] = is_missing or "num_classes" in site
            return _draw(site) if site["is_drawn"] else None
        if not fn.support.is_discrete and (name.endswith(UNOBSERVED) or not is_real(fn)):
            shape = site["kwargs"]["sample_shape"] + fn.batch_shape
            unit = dist.Unit(np.broadcast_to(np.float32(1), shape))
            empty = np.empty((*shape, 0), np.float32)
            numpyro.sample(f"_{name}_log_det", unit, obs=empty, infer={_OWNER: name})
        return value

    return chosen


def _draw(site: Message) -> jax.Array:
    options = site["kwargs"]
    return draw(jax.lax.stop_gradient(site["fn"]), options["rng_key"], options["sample_shape"])


def fold_jacobians(trace: dict[str, Message]) -> dict[str, Message]:
    """Takes those factors out of a trace, and leaves their masks and scales with their sites."""
    for key in [key for key, site in trace.items() if _OWNER in site.get("infer", ())]:
        factor = trace.pop(key)
        if (site := trace.get(factor["infer"][_OWNER])) is None:
            continue
        if mask_of(factor["fn"]) is not None:
            site["jacobian_mask"] = factor["fn"].log_prob(factor["value"]) != 0
        site["jacobian_scale"] = own_scale(factor)
    return trace


def own_scale(site: Message) -> Any:
    """What the `scale` handlers around a site multiply it by, if any. Subsampling is left out."""
    return site.get("plate_to_scale", {}).get(None)
