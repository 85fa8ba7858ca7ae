"""The Laplace approximation."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax
import numpy as np

from numpyro_bnn._src.algorithms.laplace.gaussian import joint_structure, newton
from numpyro_bnn._src.algorithms.laplace.laplace_checks import (
    MAX_VARIANCE_FACTOR,
    check_linearization,
    check_variances,
)
from numpyro_bnn._src.algorithms.laplace.likelihoods import check_likelihoods, warn_of_likelihoods
from numpyro_bnn._src.algorithms.laplace.mode_record import (
    MAX_OFFSET,
    MAX_SINGLE_OFFSET,
    NOT_CHECKED,
    RUN_LONGER,
    ModeRecord,
)
from numpyro_bnn._src.algorithms.laplace.scales import with_best_factors
from numpyro_bnn._src.algorithms.laplace.sites import chosen_sites, split_sites
from numpyro_bnn._src.algorithms.laplace.trained import warn_if_retrained
from numpyro_bnn._src.algorithms.method import Algorithm, Method, Snapshot
from numpyro_bnn._src.algorithms.starts import (
    Start,
    check_search,
    descend,
    point_posterior,
    starting_point,
)
from numpyro_bnn._src.curvature import kronecker, matrices
from numpyro_bnn._src.curvature.descent import LEARNING_RATE
from numpyro_bnn._src.curvature.evidence import maximize_evidence
from numpyro_bnn._src.curvature.local import Local
from numpyro_bnn._src.curvature.mode import Search, default_num_steps
from numpyro_bnn._src.curvature.structured import (
    DENSE_BY_DEFAULT,
    RANK,
    BlockPrecision,
    PrecisionBuilder,
    StructureName,
    check_structure,
    choose_structure,
)
from numpyro_bnn._src.distributions import Dense, Diagonal, Gaussian
from numpyro_bnn._src.model.checks.training import STOCHASTIC
from numpyro_bnn._src.model.dependence import is_network, prior_scale_sites
from numpyro_bnn._src.model.target import Target, require_latents
from numpyro_bnn._src.model.tempering import as_names
from numpyro_bnn._src.options import Rate
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.posterior import gaussian_of
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.noise import split
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.types import Position


def laplace(
    structure: StructureName | None = None,
    *,
    num_steps: int | None = None,
    learning_rate: Rate = LEARNING_RATE,
    rank: int = RANK,
    sites: str | Iterable[str] | None = None,
    last_layer: bool = False,
    start: Start = None,
) -> Method:
    """The Laplace approximation: a Gaussian at a mode, whose precision is the curvature there.

    Use it to add uncertainty to a trained network, or to estimate the evidence (marginal
    likelihood). The Gaussian is over the unconstrained values. Its precision is the generalised
    Gauss-Newton matrix of the likelihood plus the curvature of the prior, and `Posterior.predict`
    linearises the model around its mean.

    Positive sites, and sites that set the scale of a prior, are centred where the evidence is
    highest, because the joint mode estimates them poorly.

    Args:
        structure: Which correlations the Gaussian keeps. ``"dense"`` keeps all and ``"diag"``
            none. ``"kron"`` keeps two Kronecker factors for each dense or convolutional layer, in
            any framework. ``"lowrank"`` keeps the ``rank`` directions in which the posterior
            differs most from the prior. The default is ``"dense"`` for up to 5,000 values. Above
            that it is ``"kron"``, or ``"diag"`` for a model with no layer.
        num_steps: The number of steps of Adam towards the mode. The default is that of
            `map_estimate`, or no steps if there is a ``start``. Raise it if `diagnose` reports
            ``not_at_mode``.
        learning_rate: Adam's peak learning rate, relative to each site's scale. The default is
            0.03. Lower it if the loss in ``posterior.history`` is unstable. A schedule,
            as optax makes one, replaces the warm-up and decay.
        rank: How many directions ``"lowrank"`` keeps. The default is 100. Raise it if `diagnose`
            reports ``rank_too_low``.
        sites: The sites that vary, while the others stay at the mode. Each entry is a name, a
            prefix that ends before a dot such as ``"net.1"``, or a pattern such as ``"*.b"``. By
            default all the sites vary. Name fewer to make a large network cheaper.
        last_layer: Whether only the last layer varies, together with any ``sites``. The default
            is False.
        start: The weights of a network that is already trained: ``"init"`` for a module's own, a
            point estimate, a Gaussian posterior (its mean is used), or a dict of values by site.
            The curvature is computed there, unless you also set ``num_steps``. By default the
            network is trained first.

    Returns:
        A method for `fit`, whose posterior holds a `Gaussian` and has a ``log_evidence``.

    Examples:
        The approximation is exact for a linear model with Gaussian noise.

        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     with numpyro.plate("data", len(x)):
        ...         numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 64)
        >>> method = bnn.methods.laplace()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> gaussian = posterior.distribution
        >>> print(f"{gaussian.mean[0]:.1f} +- {gaussian.variance()[0] ** 0.5:.1f}")
        2.0 +- 0.1

    References:
        Daxberger, Kristiadi, Immer, Eschenhagen, Bauer and Hennig, "Laplace Redux: Effortless
        Bayesian Deep Learning", NeurIPS 2021.

        Immer, Korzepa and Bauer, "Improving predictions of Bayesian neural nets via local
        linearization", AISTATS 2021.
    """
    check_structure(structure, rank)
    check_search(num_steps, learning_rate, start)
    patterns = as_names(sites)

    def learn_scales(
        target: Target, rng_key: jax.Array, factored: PrecisionBuilder | None = None
    ) -> Target:
        require_latents(target, "Laplace")
        point = Search(target, True, 0).settled(starting_point(target, rng_key, start, False))
        held = sum(split_sites(target, chosen_sites(target, patterns, last_layer)), ())
        return with_best_factors(target, point, held, factored or PrecisionBuilder("kron"))

    def with_scales(target: Target, rng_key: jax.Array, runner: Runner) -> Posterior:
        factored = PrecisionBuilder("kron")  # It keeps the factors, which no prior changes.
        return run(learn_scales(target, rng_key, factored), rng_key, runner, factored)

    def run(
        target: Target, rng_key: jax.Array, runner: Runner, factored: PrecisionBuilder | None = None
    ) -> Posterior:
        require_latents(target, "Laplace")
        chosen = chosen_sites(target, patterns, last_layer)
        size = target.layout.select(chosen or target.layout.names).size
        has_layers = chosen or (
            structure is None and size > DENSE_BY_DEFAULT and kronecker.layers_of(target)
        )
        name = choose_structure(size, structure, "kron" if has_layers else "diag")
        count = num_steps or (default_num_steps(target) if start is None else 0)
        search = Search(target, True, count, learning_rate, runner)
        descent_key, evidence_key = split(rng_key, 2)

        def near(search: Search, point: Position, history: np.ndarray) -> Posterior:
            build = factored if factored and name == "kron" else PrecisionBuilder(name, rank)
            posterior = laplace_near(search, evidence_key, point, build, chosen)
            return replace(posterior, history=history if count else None)

        def so_far(point: Position, history: np.ndarray) -> Snapshot:
            def whole() -> Posterior:
                return near(replace(search, num_steps=0), search.settled(point), history)

            return Snapshot(point_posterior(target, point, history), whole)

        with runner.stage("laplace", count) as stage:
            point, history = descend(search, descent_key, start, stage, so_far)
        if start is None and target.earlier is None:
            warn_if_retrained(target, point)
        return near(search, point, history)

    keeps_weights = start is not None and not num_steps
    algorithm = Algorithm(run, None, with_scales, learn_scales) if keeps_weights else Algorithm(run)
    algorithm = replace(algorithm, takes_padding=True, is_quick=True)
    return Method("laplace", algorithm, admits=STOCHASTIC)


def laplace_near(
    search: Search,
    rng_key: jax.Array,
    point: Position,
    build: PrecisionBuilder,
    chosen: tuple[str, ...] | None = None,
) -> Posterior:
    """The Laplace approximation at the mode near a point that Adam has reached.

    If some sites are ``chosen``, it is over those and the scales that bear on them.
    """
    by_row = matrices.with_rows(search.target)
    scales, fixed = split_sites(search.target, chosen)
    marginal = None
    if scales:
        if fixed:
            point = search.polish(point, prior_scale_sites(search.target))
        large = {"kron": build, "lowrank": PrecisionBuilder("kron")}.get(build.structure)
        marginal = maximize_evidence(search, rng_key, point, scales, large, fixed)
        point = marginal.point
    held = scales + fixed if scales else tuple(n for n in fixed if n in prior_scale_sites(by_row))
    point = search.polish(point, held)
    local = Local(by_row, point, by_row.layout.select(set(point) - set(scales + fixed)))
    local, precision, energy, offsets = newton(search, local, build)
    record = LaplaceRecord(
        evidence_sites=scales,
        evidence_offset=marginal.offset if marginal else None,
        structure=build.structure,
        mode_offset=float(np.sqrt(np.sum(offsets**2) / max(precision.effective_size, 1))),
        largest_mode_offset=float(np.max(np.abs(offsets), initial=0)),
        repaired=precision.repaired,
    )
    if isinstance(precision, BlockPrecision):
        record = replace(
            record,
            unfactored_sites=precision.unfactored_sites,
            prior_correlations_dropped=precision.prior_correlations_dropped,
            dropped_curvature=precision.dropped_curvature,
        )

    target = search.target.with_params(local.point)
    structure, log_det = joint_structure(local, precision, marginal, scales)
    if fixed:  # They are constants, whose prior is no part of the evidence.
        energy += float(_log_prior(target, local.point, fixed))
    size = target.layout.size - target.layout.select(fixed).size
    gaussian = jax.device_put(Gaussian(target.layout.ravel(local.point), structure))
    warn_of_likelihoods(target, gaussian)
    return Posterior(
        target,
        gaussian,
        method=f"laplace ({build.structure})",
        log_evidence=float(-energy + 0.5 * (size * np.log(2 * np.pi) - log_det)),
        record=record,
    )


@compiled
def _log_prior(target: Target, point: Position, names: tuple[str, ...]) -> jax.Array | float:
    terms = target.terms(point)
    return sum(target.power(n) * terms[n].total() + terms[n].log_jacobian() for n in names)


@dataclass(frozen=True, eq=False, kw_only=True)
class LaplaceRecord(ModeRecord):
    """The record of a Gaussian whose precision is the curvature at its mean.

    Attributes:
        structure: The structure of the precision.
        mode_offset: The distance from the mean to the mode in standard deviations, as a root mean
            square over the directions that the data determines.
        largest_mode_offset: That distance in the worst direction.
        repaired: Whether negative or zero curvature had to be raised.
        unfactored_sites: For "kron", the sites that have no Kronecker factors.
        prior_correlations_dropped: For "kron", whether the prior has correlations that are lost.
        dropped_curvature: For "lowrank", the largest factor by which a variance is wrong.
        empirical_fisher: Whether squared gradients stand in for the curvature.
    """

    kind = "laplace"
    is_linearized = True

    structure: StructureName | None = None
    mode_offset: float | None = None
    largest_mode_offset: float | None = None
    repaired: bool | None = None
    unfactored_sites: tuple[str, ...] | None = None
    prior_correlations_dropped: bool | None = None
    dropped_curvature: float | None = None
    empirical_fisher: bool | None = None

    def check(self, posterior: Posterior, rng_key: jax.Array, findings: Findings) -> None:
        """Checks the mode, the curvature, the evidence and the linearisation."""
        gaussian = posterior.distribution if isinstance(posterior.distribution, Gaussian) else None
        self._check_mode(posterior, findings)
        self._check_precision(findings)
        if gaussian is not None and gaussian.fixed:
            fixed = list(gaussian.fixed)
            varied = [name for name in posterior.target.layout.names if name not in fixed]
            held = f"All sites but {varied}" if len(varied) < len(fixed) else f"The sites {fixed}"
            findings.notes.append(f"{held} are held at the mode.")
        if gaussian is not None and self.empirical_fisher:
            check_variances(posterior.target, gaussian, findings)
        if gaussian is not None and self.structure:
            check_likelihoods(posterior.target, gaussian, findings)
        self.check_evidence(findings)
        check_linearization(posterior, rng_key, findings)
        note = "A Gaussian at one mode knows nothing of skew or of other modes."
        if gaussian is not None and isinstance(gaussian.structure, Diagonal):
            note += (
                " A diagonal one ignores correlations, so its variances can be far off either way."
            )
        findings.notes.append(note)

    def next_method(self, posterior: Posterior) -> Method:
        """Laplace again, with a dense precision if that is affordable and the old one had blocks.

        Only a dense precision holds both the old correlations and the new.
        """
        gaussian = gaussian_of(posterior, "posterior")
        if self.structure in ("kron", "lowrank"):
            return laplace(choose_structure(gaussian.size, None, self.structure))
        return laplace("dense" if isinstance(gaussian.structure, Dense) else "diag")

    def _check_mode(self, posterior: Posterior, findings: Findings) -> None:
        if (offset := self.mode_offset) is None:
            findings.flag(
                "unchecked",
                f"The method {posterior.method} did not record how far its mean is from a mode.",
                "Compare it with `methods.laplace`.",
            )
            return
        findings.stats["mode_offset"] = offset
        largest = offset if self.largest_mode_offset is None else self.largest_mode_offset
        if posterior.target.training:
            findings.notes.append(NOT_CHECKED)
            return
        if offset <= MAX_OFFSET and largest <= MAX_SINGLE_OFFSET:
            return
        message = (
            f"The Gaussian is centred about {offset:.2g} standard deviations from a mode, and "
            f"{largest:.2g} in its worst direction."
        )
        is_searched = posterior.history is not None or not posterior.method.startswith("laplace")
        if is_searched or not is_network(posterior.target):
            findings.flag("not_at_mode", message, RUN_LONGER)
        elif "prior_scale" in (self.learned or ()):
            findings.notes.append(f"{message} The weights were kept as they were trained.")
        else:  # A search would give up the trained weights for the mode of an unsuitable prior.
            advice = (
                "The weights were trained under another prior than the model's. To keep them, "
                'leave `num_steps` unset and pass `prior_scale="learn"` to `fit`.'
            )
            findings.flag("not_at_mode", message, advice)

    def _check_precision(self, findings: Findings) -> None:
        """Adds how the precision departs from the Gauss-Newton matrix."""
        if self.repaired:
            findings.flag(
                "curvature_repaired",
                "The curvature was zero or negative in some directions, whose variance is made up.",
                "Give every site a proper prior, or use a sampler.",
            )
        if (factor := self.dropped_curvature) is not None:
            findings.stats["dropped_curvature"] = factor
            if not factor <= MAX_VARIANCE_FACTOR:
                findings.flag(
                    "rank_too_low",
                    f"A direction beyond the rank has a variance that is off by a factor of "
                    f"{factor:.3g}, and the evidence is off too.",
                    'Raise `rank` above the effective dimension, or use `structure="kron"`.',
                )
        if self.prior_correlations_dropped:
            findings.flag(
                "prior_correlations_dropped",
                "The prior ties values together, which Kronecker factors cannot hold.",
                'Non-centre the model, or use `structure="dense"` or `"lowrank"`.',
            )
        if self.structure == "kron":
            others = list(self.unfactored_sites or ())
            note = "Kronecker factors take the layers as independent."
            findings.notes.append(note + f" The sites {others} are in no layer." * bool(others))
