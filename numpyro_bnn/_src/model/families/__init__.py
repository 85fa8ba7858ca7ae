"""What is known of each family of distributions, beyond what NumPyro's classes offer."""

from numpyro_bnn._src.model.families.outputs import from_outputs, has_outputs, logits_of, to_outputs
from numpyro_bnn._src.model.families.pytrees import stackable
from numpyro_bnn._src.model.families.sampling import draw
from numpyro_bnn._src.model.families.wrappers import (
    BERNOULLI,
    CATEGORICAL,
    CENSORED,
    ONE_SIDED_CENSORED,
    LeftOut,
    base_support,
    bounds,
    castable,
    has_censored_values,
    has_own_support,
    is_censored,
    is_circular,
    is_real,
    mask_of,
    parameters,
    unwrap,
    with_base,
)

__all__ = [
    "BERNOULLI",
    "CATEGORICAL",
    "CENSORED",
    "ONE_SIDED_CENSORED",
    "LeftOut",
    "base_support",
    "bounds",
    "castable",
    "draw",
    "from_outputs",
    "has_censored_values",
    "has_outputs",
    "has_own_support",
    "is_censored",
    "is_circular",
    "is_real",
    "logits_of",
    "mask_of",
    "parameters",
    "stackable",
    "to_outputs",
    "unwrap",
    "with_base",
]
