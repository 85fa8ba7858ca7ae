"""The parts of a PAC-Bayes bound on classification error (Dziugaite and Roy, 2017).

The prior's variances are the model's times ``WIDEST exp(-j / DENSITY)``. Each j = 1, 2, ... gets
6 / (pi j)^2 of the failure probability, so the bound holds for all at once and the data may choose.
"""

import math
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.jaxpr.interpret import flat_program
from numpyro_bnn._src.jaxpr.queries import reached
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import BERNOULLI, CATEGORICAL, logits_of, mask_of, unwrap
from numpyro_bnn._src.model.target import Target, position_shapes
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Batch, Position

WIDEST = 100.0  # The largest factor on the prior's variances.
DENSITY = 100.0  # The number of factors in each unit of their logarithm.


def budget(kl: Any, index: Any, rows: int, delta: float, library: ModuleType = np) -> Any:
    """What bounds the binary KL divergence of the training error from the true one.

    ``index`` is j, or None for a prior that was fixed in advance.
    """
    union = 0.0 if index is None else 2 * library.log(index) + math.log(math.pi**2 / 6)
    return (kl + union + library.log(rows / delta)) / (rows - 1)


def label_site(target: Target) -> str:
    """The site whose error is bounded. Refuses a model for which no bound would hold."""
    sites, model = target.structure.by_name, target.call.unpack()[0]
    if isinstance(model, EncodedModel):
        raise ModelError(
            "A ready-made model keeps scalers from its data, so its prior depends on that data. "
            "Write the network with `nn.mlp`, on inputs with a fixed scaling."
        )
    if target.params:
        raise ModelError(
            f"The `param` sites {list(target.params)} were tuned on the same data, and a bound has "
            "no correction for that. Fix their values, or give them Normal priors."
        )
    if target.earlier is not None:
        raise ModelError("The prior is an earlier posterior, which may have seen the same rows.")
    observed = target.structure.names("observed", "factor")
    site = sites[observed[0]] if len(observed) == 1 else None
    if site is None or site.family not in CATEGORICAL + BERNOULLI or site.masked or not site.shape:
        raise ModelError(
            "A bound needs one observed site, Categorical or Bernoulli with a label in each row, "
            f"and no factor or mask. The model has {list(observed)}."
        )
    if site.shape[0] < 2:
        raise ModelError("A bound needs at least two rows.")
    if read := [name for name in target.call.data if name not in target.call.arrays]:
        raise ModelError(
            f"The model reads the values of `{read[0]}` while it is traced, so the data may set "
            "its prior or its shape. Write those as constants."
        )
    _check_prior(target)
    return site.name


def _moments(target: Target, position: Position) -> tuple[Position, Position]:
    means, variances = {}, {}
    for name, term in target.terms(position).items():
        if name in target.layout.names:
            base = unwrap(term.fn)
            if type(base) is not dist.Normal or mask_of(term.fn) is not None:
                raise ModelError(
                    f"A bound needs fixed Normal priors, but that of site {name!r} is "
                    f"{type(base).__name__}. To learn a scale, fix it in the model and use "
                    "`methods.pac_bayes` or `tune_scale=True`, which pay for the choice."
                )
            means[name] = jnp.broadcast_to(1.0 * base.loc, term.value.shape)
            variances[name] = jnp.broadcast_to(1.0 * base.scale**2, term.value.shape)
    return means, variances


def _check_prior(target: Target) -> None:
    data = {name: x for name, x in target.call.data.items() if name in target.call.arrays}

    def moments(inputs: Any) -> Any:
        call = replace(target.call, arrays=target.call.arrays | inputs[0])
        means, variances = _moments(replace(target, call=call), inputs[1])
        return [(means[name], variances[name]) for name in target.layout.names]

    shapes = position_shapes(target)
    jaxpr = flat_program(moments, (data, shapes))[0].jaxpr
    moved = reached(jaxpr, jaxpr.invars)
    for i, var in enumerate(jaxpr.outvars):
        if id(var) in moved:
            raise ModelError(
                f"The prior of site {target.layout.names[i // 2]!r} is set by the data or by other "
                "sites, so it is tuned on the same rows. Fix it in the model; `methods.pac_bayes` "
                "and `tune_scale=True` choose its scale and pay for the choice."
            )


def starts_from_data(target: Target) -> tuple[str, ...]:
    """The latent sites whose starting value is computed from an argument."""

    def starts(data: dict[str, Any]) -> list[jax.Array]:
        call = replace(target.call, arrays=target.call.arrays | data)
        position = replace(target, call=call).init(jax.random.key(0))
        return [position[name] for name in target.layout.names]

    jaxpr = flat_program(starts, target.call.data)[0].jaxpr
    moved, pairs = (
        reached(jaxpr, jaxpr.invars),
        zip(target.layout.names, jaxpr.outvars, strict=True),
    )
    return tuple(name for name, var in pairs if id(var) in moved)


@compiled
def prior_moments(target: Target) -> tuple[Position, Position]:
    """The mean and the variance of each latent site under the model's prior."""
    return _moments(target, target.init(jax.random.key(0)))


def classify(
    target: Target, name: str, position: Position, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """The error rate of the most probable class, and each label's log probability."""
    term = target.terms(position, batch)[name]
    logits, labels = logits_of(unwrap(term.fn)), jnp.asarray(term.value).astype(int)
    is_binary = isinstance(unwrap(term.fn), BERNOULLI)
    guesses = logits > 0 if is_binary else jnp.argmax(logits, axis=-1)
    return jnp.mean(guesses != labels, dtype=float), unwrap(term.fn).log_prob(labels)
