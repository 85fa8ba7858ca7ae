"""The likelihoods of `regression`. Each has a location and a spread on the scale of its link."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import logit

from numpyro_bnn._src.models.tables.scalers import TargetScaler

Family = Literal["normal", "poisson", "negative_binomial", "gamma", "lognormal", "beta"]

COUNTS = ("poisson", "negative_binomial")
# With less spread, the terms of a density that has a gamma function cancel in float32.
_LEAST_SPREAD = 0.005


def check_support(family: Family, y: np.ndarray, argument: str = "y") -> None:
    """Refuses a matrix of targets that the family cannot have given."""
    if family in COUNTS:
        is_valid, wanted = (y >= 0) & (y == np.floor(y)), "whole numbers from 0"
        remedy = 'For amounts, take "gamma" or "lognormal".'
    elif family == "beta":
        rounded = y.astype(jnp.result_type(float))
        is_valid = (rounded > 0) & (rounded < 1)
        wanted = f"numbers that lie strictly between 0 and 1 in {rounded.dtype}"
        remedy = "Divide percentages by 100, and move any 0 or 1 inwards by half the resolution."
    elif family in ("gamma", "lognormal"):
        is_valid, wanted = y > 0, "positive numbers"
        remedy = "Replace a 0 by half the smallest value that can be measured, or drop the row."
    else:
        return
    if not is_valid.all():
        row, column = np.argwhere(~is_valid)[0]
        raise ValueError(
            f"{argument} has {y[row, column]} in row {row}, but the {family} family takes only "
            f"{wanted}. {remedy}"
        )


def link_scaler(family: Family, y: np.ndarray) -> TargetScaler:
    """A typical value and spread of the targets, on the scale of the link."""
    if family not in COUNTS:
        link: Any = {"normal": np.asarray, "beta": logit}.get(family, np.log)
        return TargetScaler.of(link(y))
    mean = (y.sum(axis=0) + 0.5) / len(y)
    # Rare counts vary little, whatever their rates do.
    spread = np.maximum(np.log(y + 0.5).std(axis=0), np.minimum(1, mean**-0.5))
    return TargetScaler(np.log(mean).squeeze(), spread.squeeze())


def distribution(family: Family, loc: jax.Array, spread: Any) -> dist.Distribution:
    """The family at a location, whose link then has about the standard deviation ``spread``.

    For counts that is the spread of the rate, beyond Poisson noise.
    """
    if family == "normal":
        return dist.Normal(loc, spread)
    if family == "lognormal":
        return dist.LogNormal(loc, spread)
    if family == "poisson":
        return dist.Poisson(jnp.exp(loc))
    concentration = 1 / (spread**2 + _LEAST_SPREAD**2)
    if family == "negative_binomial":
        return dist.NegativeBinomial2(jnp.exp(loc), concentration)
    if family == "gamma":
        return dist.Gamma(concentration, concentration * jnp.exp(-loc))
    return dist.Beta(concentration * (1 + jnp.exp(loc)), concentration * (1 + jnp.exp(-loc)))
