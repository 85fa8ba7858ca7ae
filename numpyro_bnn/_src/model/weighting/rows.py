"""Leaving some rows out of the density of named sites."""

from typing import Any

import jax.numpy as jnp
import numpyro
from numpyro import handlers

from numpyro_bnn._src.model.enumeration.factors import STEP
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import LeftOut, unwrap, with_base
from numpyro_bnn._src.model.processes.joint import JointRows
from numpyro_bnn._src.types import Message


class mask_rows(handlers.substitute):
    """Unlike `mask`, this takes named sites only. As a `substitute` it reaches into a `scan`."""

    def __init__(self, sites: tuple[str, ...], kept: Any) -> None:
        super().__init__(substitute_fn=self._mask)
        self._sites, self._kept, self._is_in_process = sites, jnp.asarray(kept), False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "process":  # Its name lacks the prefix of any `scope`.
            self._is_in_process = any(name.endswith(msg["args"][0]) for name in self._sites)
        elif msg["type"] == "inspect" and self._is_in_process:  # An exact GP asks for its mask.
            handlers.mask(mask=self._kept).process_message(msg)
        super().process_message(msg)

    def _mask(self, site: Message) -> None:
        if site["type"] != "sample" or site["name"] not in self._sites:
            return
        fn, base, self._is_in_process = site["fn"], unwrap(site["fn"]), False
        if (step := site["infer"].get(STEP)) is not None:
            site["fn"] = LeftOut(fn, self._kept[step])
        elif not isinstance(base, JointRows):
            shape = jnp.broadcast_shapes(jnp.shape(site["value"]), fn.shape())
            # An enumerated site adds axes to the distribution, and none to the observed value.
            ndim = jnp.ndim(site["value"]) if site["value"] is not None else len(shape)
            if ndim <= base.event_dim:
                raise ModelError(
                    f"One {type(base).__name__} covers all the rows of site {site['name']!r}, so "
                    "none can be left out. Give each row a distribution, or use `gp.marginal`."
                )
            is_whole = ndim == fn.event_dim
            ones = (1,) * (ndim - 1 - (base if is_whole else fn).event_dim)
            kept = numpyro.subsample(self._kept.reshape(-1, *ones), event_dim=0)
            site["fn"] = with_base(fn, LeftOut(base, kept)) if is_whole else LeftOut(fn, kept)
