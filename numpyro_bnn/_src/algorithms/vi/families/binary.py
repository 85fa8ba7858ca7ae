"""`Binary`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_bnn._src.algorithms.vi.parts import Estimate, Family, Q, Rates, View
from numpyro_bnn._src.distributions import Factorized
from numpyro_bnn._src.distributions.factors import Categorical
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.families import BERNOULLI
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tracing import Relaxed
from numpyro_bnn._src.options import check_positive
from numpyro_bnn._src.runtime.noise import normal_like

_LONGEST_STEP = 1.0  # Of λ. A relaxed gradient at a weight that is nearly sure has a heavy tail.


@dataclass(frozen=True)
class Binary(Family):
    """Independent Bernoulli sites b, read as weights 2 b - 1 whose mean is tanh(λ).

    The model must be differentiable in b, and its other unknowns must be ``param`` sites.

    Args:
        init_scale: The standard deviation of the random initial λ, by default 1. A larger one
            starts with surer weights.

    References:
        Meng et al. (2020), "Training Binary Neural Networks using the Bayesian Learning Rule",
        https://arxiv.org/abs/2002.10778.
    """

    init_scale: float = 1.0

    admits = ("discrete",)

    def __post_init__(self) -> None:
        check_positive("init_scale", self.init_scale)

    @property
    def usual_rate(self) -> float:
        return 0.01

    def bind(self, target: Target) -> Family:
        for name in target.layout.names:
            if target.structure.by_name[name].family not in BERNOULLI:
                raise ModelError(
                    f"Site {name!r} is not Bernoulli, and binary weights can have no other latent "
                    "site beside them. Make it a `param` site, or use `methods.mean_field`."
                )
        position = target.layout.unravel(jnp.zeros(target.layout.size))
        try:
            jax.eval_shape(target.energy, jax.tree.map(Relaxed, position))
        except (TypeError, IndexError) as error:
            raise ModelError(
                f"The model cannot take values between 0 and 1 at {list(position)}, as when one is "
                f"an index. Use `methods.mean_field`. The model raised: {error}"
            ) from error
        return self

    def init(self, target: Target, rng_key: jax.Array) -> Q:
        noise = normal_like(rng_key, target.layout.unravel(jnp.zeros(target.layout.size)))
        return {"natural": jax.tree.map(lambda x: self.init_scale * x, noise)}

    def move(self, view: View, q: Q, estimate: Estimate, rates: Rates) -> Q:
        def move(natural: jax.Array, gradient: jax.Array) -> jax.Array:
            step = rates.mean * (natural + gradient)
            return natural - jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP)

        return {"natural": jax.tree.map(move, q["natural"], estimate.gradient)}

    def distribution(self, target: Target, q: Q) -> Factorized:
        factors: dict[str, Any] = {
            name: Categorical(jax.nn.log_sigmoid(2 * jnp.stack([-x, x], axis=-1)), True)
            for name, x in q["natural"].items()
        }
        return Factorized(factors, target.layout)
