"""`AutoIVON`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Batch, Model, Temper
from numpyro_bnn.curvature.laplace import Approximation
from numpyro_bnn.vi.base import Params, TargetGuide
from numpyro_bnn.vi.ivon import IVON, Estimate, IVONState, to_gaussian


class AutoIVON(TargetGuide):
    """A diagonal Gaussian guide, fitted by natural gradients with IVON.

    The prior is the model's own. Its ``param`` sites are fitted by Adam.

    Args:
        model: A NumPyro model.
        batch_size: Rows in a minibatch. By default what the model's own plates ask for, or all.
        learning_rate: The longest step of the mean, in posterior standard deviations. It warms up
            and then decays to zero.
        beta2: Fixes how slowly the curvature is averaged. By default that follows the length of
            the run, so that a short one too forgets ``init_scale``.
        init_scale: The first standard deviation. By default a tenth of each layer's scale.
        antithetic: Whether each step takes two opposite draws, which costs a second gradient and
            removes minibatch noise from the curvature. By default it does, up to 20,000 values.
        temperature: T.
        temper: "likelihood" targets p(D|w)^(1/T) p(w); "posterior" (p(D|w) p(w))^(1/T).
        likelihood: The likelihood sites, if not the observed ones.
        prefix: Goes into the params' names, ``{site}_{prefix}_loc`` and ``{site}_{prefix}_scale``.

    Example:
        ``SVI(model, guide, guide.optimizer(4000), guide.loss()).run(key, 4000, x, y)``
    """

    kind = "variational"

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        learning_rate: float = 3.0,
        beta2: float | None = None,
        init_scale: float | None = None,
        antithetic: bool | None = None,
        temperature: Any = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
        prefix: str = "auto",
    ) -> None:
        super().__init__(model, batch_size, temperature, temper, likelihood, prefix)
        self._rule = IVON(learning_rate, beta2, init_scale, antithetic)

    def _initial(self, target: Target, rng_key: jax.Array) -> Params:
        mean = target.init(rng_key)
        return self._named(mean, "loc") | self._named(
            self._rule.initial_scale(target, mean), "scale"
        )

    def _optimizer(self, num_steps: int) -> tuple[Any, Any, Any]:
        def init(target: Target, params: Params) -> IVONState:
            mean, scale = self._site_params(params, "loc"), self._site_params(params, "scale")
            return self._rule.init(target, mean, scale, {n: params[n] for n in target.params})

        def update(handed: Params, state: IVONState) -> IVONState:
            gradient = self._site_params(handed, "loc") | {n: handed[n] for n in state.params}
            probe, response = self._site_params(handed, "scale"), handed[self._progress][0]
            return self._rule.update(state, Estimate(gradient, probe, response), num_steps)

        def get_params(state: IVONState) -> Params:
            scale = jax.tree.map(jax.lax.rsqrt, state.precision)
            progress = {self._progress: jnp.array([state.step, num_steps, state.skipped], float)}
            return (
                state.params
                | self._named(state.mean, "loc")
                | self._named(scale, "scale")
                | progress
            )

        return init, update, get_params

    def _objective(
        self, target: Target, params: Params, batch: Batch, rng_key: jax.Array
    ) -> jax.Array:
        """The negative ELBO. It hands the estimate to the optimiser as if it were its gradient."""
        own = {name: params[name] for name in target.params}
        inputs = self._site_params(params, "loc"), self._site_params(params, "scale"), own
        mean, scale, progress = *inputs[:2], params[self._progress][0]
        loss, estimate = self._rule.estimate(target, *jax.lax.stop_gradient(inputs), batch, rng_key)
        handed = optax.tree.vdot((mean | own, scale, progress), tuple(estimate))
        return _with_value(handed, loss)

    def _approximate(self, target: Target, params: Params) -> Approximation:
        precision = jax.tree.map(lambda scale: scale**-2, self._site_params(params, "scale"))
        gaussian = to_gaussian(target, self._site_params(params, "loc"), precision)
        return Approximation(target, gaussian, "ivon", {"progress": params[self._progress]})


@jax.custom_jvp
def _with_value(surrogate: jax.Array, value: jax.Array) -> jax.Array:
    """``value``, with the derivative of ``surrogate``."""
    return value


_with_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
