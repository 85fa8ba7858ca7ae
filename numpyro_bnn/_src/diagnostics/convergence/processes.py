"""Checks of a fitted model's Gaussian processes, and the covariance that they have learned."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.algorithms.laplace.mode_record import ModeRecord
from numpyro_bnn._src.model.processes.bases import covariance_sites
from numpyro_bnn._src.model.processes.health import checks_at
from numpyro_bnn._src.model.processes.messages import Processes
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import check_memory
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.evaluation.forward import Forward
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.inputs.binding import bind_inputs
from numpyro_bnn._src.posterior.members import shares
from numpyro_bnn._src.posterior.posterior import check_posterior, refreshed
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Batch, Position

_NUM_DRAWS = 16  # Each draw runs the model, and an upper quartile needs only a few.
_NUM_LOSS_DRAWS = 4  # Fewer for the inducing points' loss, which takes a pass over all the rows.
_MAX_INDUCING_LOSS = 0.05  # The cost of too few inducing points that is reported, in nats a row.


def check_processes(posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
    """Adds what the GPs report at a few draws. A problem must hold at over a quarter of them."""
    target, count = posterior.target, 1 if posterior.record.is_point else _NUM_DRAWS
    vectors = np.asarray(posterior.sample_unconstrained(rng_key, count))
    positions = [target.params | target.layout.unravel(vector) for vector in vectors]
    for checks in zip(*(checks_at(target.call, x) for x in positions), strict=True):
        check, values = checks[0], np.array([x.value for x in checks], float)
        value = float(np.quantile(values, 1.0 if check.is_fatal else 0.75, method="lower"))
        if check.code == "jitter":
            findings.stats["jitter"] = max(findings.stats.get("jitter", 0.0), float(values.max()))
        if not value <= check.limit:
            findings.flag(check.code, check.message.format(value), check.advice)
    if (record := posterior.record).is_around_mode:
        by_evidence = record.evidence_sites if isinstance(record, ModeRecord) else None
        if moved := [name for name in covariance_sites(target) if name not in (by_evidence or ())]:
            findings.flag(
                "joint_mode",
                f"The sites {moved[:4]} move a GP's inputs, and lie at their joint mode with its "
                "whitened values, which overfits.",
                "Use `gp.marginal`, or `von`, `ivon` or a sampler.",
            )
    if target.structure.processes("has_residuals"):
        loss = float(np.mean([_residual_loss(target, x) for x in positions[:_NUM_LOSS_DRAWS]]))
        findings.stats["inducing_loss"] = loss
        if not loss <= _MAX_INDUCING_LOSS:
            findings.flag(
                "few_inducing_points",
                f"What the inducing points leave open costs {loss:.2g} nats a row, which pushes "
                "the fit towards more noise and smoother functions.",
                "Use more inducing points, spread over the inputs.",
            )


@compiled
def _residual_loss(target: Target, position: Position) -> jax.Array:
    def on_batch(batch: Batch, _: jax.Array) -> jax.Array | int:
        terms = target.terms(position, batch).values()
        return sum(term._replace(expected=None).total() - term.total() for term in terms)

    return target.over_rows(on_batch) / target.num_observations


def learned_covariance(
    posterior: Posterior,
    rng_key: jax.Array,
    *args: Any,
    gp: str | None = None,
    num_samples: int = 50,
    model_kwargs: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """Computes a fitted Gaussian process's kernel matrix, averaged over the posterior.

    The average is over everything that the kernel depends on: its hyperparameters and, for a deep
    kernel, the weights of the network. `plots.covariance` draws the result.

    Args:
        posterior: A fit of a model that has a site from `gp`.
        rng_key: A JAX key, which chooses the posterior draws.
        *args: The model's arguments at the rows of interest, as for `Posterior.predict`.
        gp: The name of the Gaussian process. It is needed only if the model has several.
        num_samples: The number of posterior draws to average. The default is 50.
        model_kwargs: The model's keyword arguments. By default there are none.

    Returns:
        The kernel matrix between the rows.
    """
    check_posterior(posterior, "posterior")
    target = refreshed(posterior).target
    if not target.structure.processes():
        raise ValueError("The model of `posterior` has no site from `gp`.")
    sites = target.structure.names("observed", "deterministic")
    forward = bind_inputs(target, args, model_kwargs, sites[0]).forward
    count = 1 if posterior.record.is_point else num_samples
    parts = [x.draw(forward, False)[:2] for x in shares(posterior, rng_key, count)]
    return np.mean([_mean_covariance(*part, gp) for part in parts], axis=0)


@compiled
def _mean_covariance(forward: Forward, vectors: jax.Array, name: str | None) -> jax.Array:
    def at(vector: jax.Array) -> jax.Array:
        handler = Processes()
        forward.trace(vector, jax.random.key(0), handler)
        found = [record for record in handler.records if name in (None, record.name)]
        if len(found) != 1:
            names = [record.name for record in handler.records]
            raise ValueError(f"`gp` must name exactly one of the GPs {names}; got {name!r}.")
        return found[0].covariance()

    like = jax.eval_shape(at, vectors[0])
    check_memory(16.0 * like.size, f"A covariance of shape {like.shape}", "Pass fewer rows.")
    total = jax.lax.scan(lambda x, vector: (x + at(vector), None), jnp.zeros_like(like), vectors)
    return total[0] / len(vectors)
