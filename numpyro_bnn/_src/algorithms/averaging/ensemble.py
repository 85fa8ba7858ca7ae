"""Ensembles of independent fits: deep ensembles, MultiSWAG and the like."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.algorithms.laplace.map import map_estimate
from numpyro_bnn._src.algorithms.method import (
    Algorithm,
    Method,
    brief,
    check_method,
    run,
    takes_padding,
)
from numpyro_bnn._src.algorithms.spread import spread
from numpyro_bnn._src.curvature.mode import flatten
from numpyro_bnn._src.distributions import Draws, Mixture
from numpyro_bnn._src.model.dependence import fixed_starts, is_network
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.posterior import center_of
from numpyro_bnn._src.posterior.record import Record
from numpyro_bnn._src.runtime.checkpoint import concatenate
from numpyro_bnn._src.runtime.interrupts import Interrupted, concluding
from numpyro_bnn._src.runtime.noise import fold_in
from numpyro_bnn._src.runtime.runner import Runner

_TRIAL_MEMBERS = 2  # For scoring temperatures. One alone would favour a warmer T than several do.
_SAME_POINT = 1e-2  # Points coincide if their spread is at most this share of their size.


def ensemble(
    method: Method | None = None, *, num_members: int = 5, reinitialize: bool = True
) -> Method:
    """An equally weighted mixture of independent fits, each from its own starting point.

    Use it to cover several modes of a network. With the default method it is a deep ensemble, with
    `swag` it is MultiSWAG, and with a sampler it gives more chains. Each member keeps its own
    ``param`` sites, and a Laplace member is linearised around its own mode.

    Args:
        method: The method that fits each member. The default is `map_estimate`.
        num_members: The number of members. The default is 5, and the cost grows in proportion.
        reinitialize: Whether each member shuffles the weight arrays that always start from the
            same values, as those of a Flax or Equinox module do. The default is True. For a
            pretrained module, turn it off or give ``method`` a ``start``.

    Returns:
        A method for `fit`, whose posterior has the separate fits in ``members``.

    Examples:
        The members agree where there is data, and disagree far from it.

        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     mean = bnn.nn.mlp("net", x, [16, 1])[:, 0]
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(mean, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 32)[:, None]
        >>> y = np.sin(3 * x[:, 0])
        >>> method = bnn.methods.ensemble(num_members=3)
        >>> posterior = bnn.fit(model, key, x, y, method=method, progress_bar=False)
        >>> len(posterior.members)
        3
        >>> near, far = posterior.predict(key, np.array([[0.0], [10.0]])).epistemic_std
        >>> print(near < far)
        True

    References:
        Lakshminarayanan, Pritzel and Blundell, "Simple and Scalable Predictive Uncertainty
        Estimation using Deep Ensembles", NIPS 2017.
    """
    check_method(method)
    check_count("num_members", num_members)
    inner = method or map_estimate()

    def run_members(
        inner: Method, count: int, target: Target, rng_key: jax.Array, runner: Runner
    ) -> Posterior:
        if reinitialize and target.earlier is None and is_network(target, params=True):
            target = target.with_start(shuffled=fixed_starts(target))

        def member(i: int, own: Runner) -> Posterior:
            try:
                return run(inner, target, fold_in(rng_key, i), own)
            except Interrupted:  # Only whole members weigh the same.
                raise Interrupted() from None

        def posterior_of(fits: list[Posterior]) -> Posterior:
            members = [x for fitted in fits for x in fitted.members or [fitted]]
            members = [replace(x, target=x.target.with_start(shuffled=())) for x in members]
            return _pooled(members, runner)

        return concluding(lambda: spread("members", member, count, target, runner), posterior_of)

    trial = partial(run_members, brief(inner), min(num_members, _TRIAL_MEMBERS))
    whole = partial(run_members, inner, num_members)
    algorithm = Algorithm(whole, trial, takes_padding=takes_padding(inner))
    return replace(inner, name="ensemble", run=algorithm)


@dataclass(frozen=True, eq=False, kw_only=True)
class EnsembleRecord(Record):
    """The record of an equal mixture of fits. Each member has a record of its own."""

    kind = "ensemble"
    is_ensemble = True

    def faults(self, posterior: Posterior) -> list[str]:
        """Those of its members. Chains are judged together."""
        members = (x for x in posterior.members or () if not x.record.is_chain)
        return list(dict.fromkeys(fault for x in members for fault in x.record.faults(x)))

    def check(self, posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
        """Checks that the members differ. `diagnose` checks each of them."""
        if not (members := posterior.members):
            findings.flag(
                "unchecked",
                f"The ensemble of the method {posterior.method} has no members to check.",
                "Pass the posterior of each member to `Posterior`, as `members`.",
            )
            return
        if all(member.record.is_point for member in members):
            points = np.stack([flatten(center_of(member, "member")) for member in members])
            gap, size = np.linalg.norm(points.std(axis=0)), np.linalg.norm(points.mean(axis=0))
            if gap <= _SAME_POINT * size:
                findings.flag(
                    "members_coincide",
                    "The members all found the same point, so the ensemble has no uncertainty.",
                    "Use `laplace` or a sampler for a model with one mode.",
                )
        findings.notes.append("The members have equal weights, whatever the mass of their basins.")


def _stacked(histories: list[Any]) -> np.ndarray:
    """The members' histories as rows, with NaN after the end of one that was stopped sooner."""
    length = max(np.shape(x)[-1] for x in histories)
    rows = [row for x in histories for row in np.atleast_2d(x)]
    return np.stack([np.pad(x, (0, length - len(x)), constant_values=np.nan) for x in rows])


def _pooled(members: list[Posterior], runner: Runner) -> Posterior:
    """The equal mixture of posteriors of one target and method."""
    first, parts = members[0], [member.distribution for member in members]
    record: Record = EnsembleRecord()
    distribution: Draws | Mixture
    if isinstance(first.distribution, Draws):
        values = [part.values for part in parts if isinstance(part, Draws)]
        length = min(x.shape[1] for x in values)  # A callback may have stopped some sooner.
        values = [x[:, :length] for x in values]
        distribution = Draws(concatenate(values, runner.path("joined.npy")))
        views = np.split(distribution.values, len(members))
        members = [replace(x, distribution=Draws(v)) for x, v in zip(members, views, strict=True)]
        stats = {
            n: np.vstack([x.sample_stats[n][:, :length] for x in members])
            for n in first.sample_stats
        }
        # Chains of one and the same density are simply more chains.
        if first.record.is_chain and not first.target.fitted_params and not first.record.details:
            record = first.record
    else:
        nested = [x if isinstance(x, Mixture) else Mixture((x,), np.ones(1)) for x in parts]
        weights = np.concatenate([x.weights for x in nested]) / len(nested)
        components = tuple(component for x in nested for component in x.components)
        distribution, stats = (
            Mixture(components, weights.astype(first.target.temperature.dtype)),
            {},
        )
    return Posterior(
        first.target,
        distribution,
        method=f"ensemble of {len(members)} x {first.method}",
        history=None if first.history is None else _stacked([x.history for x in members]),
        sample_stats=stats,
        members=tuple(members),
        record=record,
    )
