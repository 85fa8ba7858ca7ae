"""What `fit` takes as a method."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

import jax

from numpyro_bnn.core.target import Target
from numpyro_bnn.posterior import Posterior


@dataclass(frozen=True)
class Method:
    """A way to fit a `Target`.

    Attributes:
        name: What it is called.
        run: ``run(target, rng_key, progress_bar)`` returns the posterior.
        full_batch: Whether it needs all the data at each step. `fit` then ignores ``batch_size``
            and the model's own subsampling.
        admits: The latent sites that it takes and most methods do not, as in `Target.from_model`.
    """

    name: str
    run: Callable[[Target, jax.Array, bool], Posterior] = field(repr=False)
    _: KW_ONLY
    full_batch: bool = False
    admits: tuple[str, ...] = ()
