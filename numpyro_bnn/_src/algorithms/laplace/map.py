"""The maximum a posteriori (MAP) estimate."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from numpyro_bnn._src.algorithms.laplace.mode_record import (
    MAX_OFFSET,
    NOT_CHECKED,
    RUN_LONGER,
    ModeRecord,
)
from numpyro_bnn._src.algorithms.method import Algorithm, Method, Snapshot
from numpyro_bnn._src.algorithms.starts import Start, check_search, descend, point_posterior
from numpyro_bnn._src.curvature.descent import LEARNING_RATE
from numpyro_bnn._src.curvature.evidence import maximize_evidence
from numpyro_bnn._src.curvature.mode import Search, default_num_steps
from numpyro_bnn._src.model.checks.training import STOCHASTIC
from numpyro_bnn._src.model.dependence import prior_scale_sites
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import Rate
from numpyro_bnn._src.posterior import Draws, Posterior
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Position

_CHECKING_STEPS = 30  # The steps of L-BFGS with which `diagnose` tries to descend further.
_NEGLIGIBLE_DESCENT = 0.1  # In nats. Less is never reported, however small the model.


def map_estimate(
    *, num_steps: int | None = None, learning_rate: Rate = LEARNING_RATE, start: Start = None
) -> Method:
    """The maximum a posteriori (MAP) estimate: ordinary training, with the prior as a regulariser.

    It finds a mode of the posterior density in the model's own, constrained coordinates. The
    result has no epistemic uncertainty. Use it as a baseline, or as the ``start`` of another
    method.

    A site that sets the scale of another site's prior has no useful joint mode, so it is set to
    maximise the evidence (marginal likelihood) instead. For an exact Gaussian process with no
    latent site, the method maximises the evidence itself and gives it as ``log_evidence``.

    Args:
        num_steps: The number of steps of Adam. The default is 20 epochs, but from 2,000 to 50,000
            steps, and fewer for a large exact Gaussian process. If gradients on all the data are
            affordable, up to a quarter as many steps of L-BFGS follow. Raise it if `diagnose`
            reports ``not_at_mode``.
        learning_rate: Adam's peak learning rate, relative to each site's scale. The default is
            0.03. Lower it if the loss in ``posterior.history`` is unstable. A schedule,
            as optax makes one, replaces the warm-up and decay.
        start: Where the search begins: a point estimate, a Gaussian posterior (its mean is used),
            a dict of values for some sites, or ``"init"`` for a module's own. By default it begins
            where the model's sites start, which for most is at random.

    Returns:
        A method for `fit`, whose posterior holds one point.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 64)
        >>> method = bnn.methods.map_estimate()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> print(f"{posterior.sample(key, 1)['slope'][0]:.1f}")
        2.0
    """
    check_search(num_steps, learning_rate, start)

    def run(target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
        count = num_steps or default_num_steps(target)
        search = Search(target, False, count, learning_rate, runner)
        descent_key, evidence_key = split(rng_key, 2)
        with runner.stage("map", count) as stage:
            point, history = descend(
                search, descent_key, start, stage, lambda *x: Snapshot(point_posterior(target, *x))
            )
        point, record = refine_mode(search, evidence_key, point)
        is_integrated = target.structure.processes() and not target.layout.size
        return Posterior(
            target.with_params(point),
            Draws(target.layout.ravel(point)[None, None]),
            method="map",
            history=history,
            log_evidence=-search.evaluate(point)[0] if is_integrated else None,
            record=record,
        )

    return Method("map", Algorithm(run, takes_padding=True, is_quick=True), admits=STOCHASTIC)


@dataclass(frozen=True, eq=False, kw_only=True)
class PointRecord(ModeRecord):
    """The record of a point estimate."""

    kind = "point"
    is_point = True

    def check(self, posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
        """Tries to descend further from the point."""
        target = posterior.target
        findings.notes.append("A point estimate has no epistemic uncertainty.")
        if target.training:
            findings.notes.append(NOT_CHECKED)
            return
        vector = np.asarray(posterior.sample_unconstrained(rng_key, 1)[0])
        point = target.params | target.layout.unravel(vector)
        search = _FullBatchSearch(target, jacobian=False, num_steps=0)
        better = search.polish(point, self.evidence_sites or (), _CHECKING_STEPS)
        fall = search.evaluate(point)[0] - search.evaluate(better)[0]
        findings.stats["remaining_descent"] = fall
        size = sum(np.size(leaf) for leaf in jax.tree.leaves(point))
        # An offset of z standard deviations costs z^2 / 2 nats for each value that is determined.
        allowed = 0.5 * MAX_OFFSET**2 * min(size, target.num_observations)
        if not fall <= max(_NEGLIGIBLE_DESCENT, allowed):
            findings.flag(
                "not_at_mode", f"A few more steps raise the log density by {fall:.3g}.", RUN_LONGER
            )
        self.check_evidence(findings)


class _FullBatchSearch(Search):
    """A search that takes its few steps on all the rows, whatever they cost."""

    @property
    def sees_all_rows(self) -> bool:
        return True


def refine_mode(
    search: Search, rng_key: jax.Array, point: Position
) -> tuple[Position, PointRecord]:
    """The mode near a point that Adam has reached, with the prior's scales set by the evidence."""
    scales, offset = prior_scale_sites(search.target), None
    if scales:
        marginal = maximize_evidence(replace(search, jacobian=True), rng_key, point, scales)
        point, offset = marginal.point, marginal.offset
    return search.polish(point, scales), PointRecord(evidence_sites=scales, evidence_offset=offset)
