"""Monte Carlo dropout."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax

from numpyro_bnn._src.algorithms.method import Algorithm, Method
from numpyro_bnn._src.algorithms.starts import Start, check_search, starting
from numpyro_bnn._src.algorithms.vi.families import Dropout
from numpyro_bnn._src.curvature import descent, kronecker
from numpyro_bnn._src.curvature.mode import Search, default_num_steps
from numpyro_bnn._src.model.dependence import prior_scale_sites
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import check_fraction
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.record import Record
from numpyro_bnn._src.runtime.loop import iterate
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Position

_State = tuple[Position, descent.AdamState]


def mc_dropout(
    rate: float = 0.1,
    *,
    sites: str | Iterable[str] | None = None,
    num_steps: int | None = None,
    learning_rate: float = descent.LEARNING_RATE,
    start: Start = None,
) -> Method:
    """Monte Carlo dropout: trains with dropout by Adam, and keeps it on for prediction.

    Write the model without dropout, since the method adds it. Treat the result as a baseline: its
    uncertainty is set by ``rate`` and does not shrink with more data, and `diagnose` cannot check
    it.

    Args:
        rate: The probability that a unit is dropped. The default is 0.1, and a higher rate gives
            wider predictions. One mask serves a whole batch.
        sites: The names of the weights whose units are dropped. A unit is a vector along a site's
            last axis, as in `vi.families.Dropout`. The default is the weights of every layer but
            the first.
        num_steps: The number of steps of Adam. The default is that of `map_estimate`. Raise it if
            the loss in ``posterior.history`` is still falling at the end.
        learning_rate: Adam's peak learning rate, relative to each site's scale. The default is
            0.03. Lower it if that loss is unstable.
        start: Where the fit begins: a point estimate, a Gaussian posterior (its mean is used), a
            dict of values for some sites, or ``"init"`` for a module's own. By default that is
            where the model's sites start, which for most is at random.

    Returns:
        A method for `fit`, whose posterior draws the weights with units dropped at random.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     mean = bnn.nn.mlp("net", x, [16, 1])[:, 0]
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(mean, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 32)[:, None]
        >>> y = np.sin(3 * x[:, 0])
        >>> method = bnn.methods.mc_dropout(rate=0.2)
        >>> posterior = bnn.fit(model, key, x, y, method=method, progress_bar=False)
        >>> weights = posterior.sample(key, 1000)["net.1.w"]
        >>> print(f"{np.mean(weights == 0):.1f} of the last layer's weights are dropped")
        0.2 of the last layer's weights are dropped

    References:
        Gal and Ghahramani, "Dropout as a Bayesian Approximation: Representing Model Uncertainty in
        Deep Learning", ICML 2016.
    """
    check_fraction("rate", rate)
    check_search(num_steps, learning_rate)
    unbound = Dropout(1 - rate, sites)

    def run(target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
        if scales := [
            name for name in prior_scale_sites(target) if name not in target.start.values
        ]:
            raise ModelError(f"Site {scales[0]!r} sets the width of a prior, which dropout cannot.")
        names = unbound.sites or [x.weight for x in kronecker.layers_of(target) if not x.is_first]
        if not names:
            raise ModelError("No hidden layer was found. Name the weights to drop in `sites`.")
        family: Any = replace(unbound, sites=names).bind(target)
        search = Search(target, True, num_steps or default_num_steps(target), learning_rate)
        init_key, batch_key, mask_key = jax.random.split(rng_key, 3)
        point = target.params | target.init(init_key)
        context = search.descent(batch_key, target.start.values), family, mask_key
        state = point, descent.adam_init(point)
        with runner.stage("mc_dropout", search.num_steps) as stage:
            (point, _), history = iterate(_step, context, state, search.num_steps, stage)
        return Posterior(
            target.with_params(point),
            family.distribution(target, {"loc": {n: point[n] for n in target.layout.names}}),
            method="mc_dropout",
            history=history,
            record=DropoutRecord(),
        )

    return starting(Method("mc_dropout", Algorithm(run)), start)


@dataclass(frozen=True, eq=False, kw_only=True)
class DropoutRecord(Record):
    """The record of Monte Carlo dropout."""

    methods = ("mc_dropout",)

    def check(self, posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
        """Says that there is nothing to check."""
        findings.flag(
            "unchecked",
            "There is no check of convergence for mc_dropout, whose spread is set by `rate`.",
            "Score it on held-out rows, or compare it with a sampler.",
        )


def _step(
    context: tuple[descent.Descent, Dropout, jax.Array], state: _State
) -> tuple[_State, jax.Array]:
    (own, family, mask_key), (point, moments) = context, state
    target, step = own.target, moments.count

    def energy(point: Position) -> jax.Array:
        weights = {"loc": {name: point[name] for name in target.layout.names}}
        dropped = family.point(weights, subkey(mask_key, step), False)
        return target.energy(point | dropped, target.draw_batch(own.rng_key, step))

    value, gradient = jax.value_and_grad(energy)(point)
    rate = descent.rate_at(own.learning_rate, step, own.num_steps)
    return descent.adam_update(point, gradient, moments, own.scales, rate, own.held), value
