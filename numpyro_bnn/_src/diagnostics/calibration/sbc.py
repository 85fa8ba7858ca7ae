"""`sbc`: simulation-based calibration."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri
from tqdm.auto import tqdm

from numpyro_bnn._src.algorithms.method import Method, run
from numpyro_bnn._src.diagnostics.calibration import uniformity
from numpyro_bnn._src.diagnostics.calibration.quantities import (
    LOG_LIKELIHOOD,
    MIN_DRAWS,
    Quantities,
    varies,
)
from numpyro_bnn._src.diagnostics.calibration.simulation import Simulator, with_data
from numpyro_bnn._src.diagnostics.prior.draws import bind_prior
from numpyro_bnn._src.fit.fit import prepare
from numpyro_bnn._src.model.checks.probe import settle_start
from numpyro_bnn._src.model.dependence import is_network
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target, require_latents
from numpyro_bnn._src.model.tempering import as_names
from numpyro_bnn._src.options import as_key, check_count
from numpyro_bnn._src.posterior.findings import Findings
from numpyro_bnn._src.posterior.inputs.binding import bind_inputs
from numpyro_bnn._src.posterior.report import Report
from numpyro_bnn._src.runtime.runner import Runner
from numpyro_bnn._src.runtime.sources import is_rows
from numpyro_bnn._src.types import Model

_MIN_SIMULATIONS = 10  # Fewer ranks say nothing about their distribution.
_ENOUGH_SIMULATIONS = 150  # Fewer can miss a variance that is wrong by a factor of two.
_ENOUGH_DRAWS = 20  # Fewer independent draws give coarse ranks, which weaken the test.
_MAX_INITIAL_FAILURES = 5  # If this many fits fail before one succeeds, their error is raised.

_SAMPLER = "Run `diagnose` on one fit, run for longer, or use a sampler such as `nuts`."
_PROBLEMS = {
    "too_narrow": (
        "The posterior is too narrow, or off centre in a direction that changes with the data",
        f"Its intervals miss the truth too often. {_SAMPLER}",
    ),
    "too_wide": (
        "The posterior is too wide",
        f"Give a sampler smaller steps or larger batches. {_SAMPLER}",
    ),
    "biased": ("The posterior is biased", f"Its draws lie to one side of the truth. {_SAMPLER}"),
    "underfit": (
        "The draws fit the data worse than the truth does",
        f"They are too wide in some direction, or ignore some of the data. {_SAMPLER}",
    ),
    "overfit": (
        "The draws fit the data better than the truth does",
        f"They keep too close to a mode, or count the data more than once. {_SAMPLER}",
    ),
    "not_uniform": (
        "The ranks are not uniform",
        f"The skew or the tails are wrong, or only some fits are. See `plots.ranks`. {_SAMPLER}",
    ),
}
_CODES = {"high": "biased", "low": "biased", "narrow": "too_narrow", "wide": "too_wide"}
_LIKELIHOOD_CODES = {"high": "overfit", "low": "underfit", "narrow": "too_narrow"}


@dataclass(frozen=True, repr=False, eq=False)
class Calibration(Report):
    """The result of `sbc`: a `Report` that also holds the ranks. `plots.ranks` draws them.

    Attributes:
        title: The method, and the number of simulations.
        stats: The test's "p_value", the number of "failed_fits", the median number of "draws" that
            a true value was ranked among, and an "error" for each group of quantities. The error is
            the root mean square of the ranks' normal scores, which is 1 for a calibrated method.
        problems: A `Problem` for each way in which the ranks are not uniform.
        notes: Limits of the test.
        ranks: For each group of quantities, an array of shape (simulations, quantities) with the
            fraction of the posterior that lies below the true value. The row of a failed fit is
            NaN.
    """

    ranks: Mapping[str, np.ndarray] = field(default_factory=dict)


def sbc(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    method: Method | None = None,
    num_simulations: int = 200,
    num_samples: int = 99,
    new_args: tuple[Any, ...] | None = None,
    new_kwargs: Mapping[str, Any] | None = None,
    sites: str | Iterable[str] | None = None,
    batch_size: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
) -> Calibration:
    """Tests whether a method recovers a model's posterior, by simulation-based calibration.

    Each simulation draws the latent sites and then the data from the prior, and fits that data. If
    the fits are exact, the true values have uniform ranks among the posterior draws. An exact
    method fails the test in one run out of 100, however many quantities are ranked.

    Args:
        model: A NumPyro model with proper priors, and with no ``factor`` or tempering.
        rng_key: A JAX key for the simulations and their fits.
        *args: The model's arguments, with the targets. The inputs and masks are kept, and the
            values of the targets are replaced by simulated ones.
        method: The method to test, from `methods`. By default it is chosen as in `fit`.
        num_simulations: The number of fits. The default of 200 detects a variance that is wrong by
            a factor of two.
        num_samples: The number of posterior draws that a true value is ranked among. The default is
            99. Chains are thinned to this number, or to half their effective sample size if that is
            less.
        new_args: The model's positional arguments on other inputs, at which its predictions are
            ranked too. By default only the training inputs are used.
        new_kwargs: The model's keyword arguments on those inputs. By default they are
            ``model_kwargs``.
        sites: The latent or deterministic sites to rank beside the predictions. By default these
            are all the latent sites, or for a network only those that hold a single value.
        batch_size: The number of rows in a minibatch. The default is that of `fit`.
        model_kwargs: The model's keyword arguments. By default there are none.
        progress_bar: Whether to show a progress bar. The default is True.

    Returns:
        A `Calibration`, which is a printable report with the ``ranks`` for `plots.ranks`.

    Raises:
        ValueError: The data is invalid, or the model cannot be simulated. The message says why.

    References:
        Talts, Betancourt, Simpson, Vehtari and Gelman, "Validating Bayesian Inference Algorithms
            with Simulation-Based Calibration", 2018. https://arxiv.org/abs/1804.06788
    """
    rng_key, findings = as_key(rng_key), Findings()
    check_count("num_simulations", num_simulations, _MIN_SIMULATIONS)
    check_count("num_samples", num_samples, MIN_DRAWS)
    if new_args is not None and not isinstance(new_args, tuple):
        raise ValueError("`new_args` must be a tuple of arguments, as in `new_args=(x_new,)`.")
    method, target = _prepare(model, args, model_kwargs, method, batch_size)
    simulator, new = Simulator(target), {}
    if new_args or new_kwargs:
        kwargs = {n: x for n, x in (model_kwargs or {}).items() if n not in simulator.arguments}
        kwargs = kwargs if new_kwargs is None else dict(new_kwargs)
        new = {
            name: bind_inputs(target, new_args or (), kwargs, name) for name in target.likelihood
        }
    quantities = Quantities(target, _sites(target, sites, findings), simulator.kept, new)

    rng = np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))
    done, errors, moves = {}, [], np.asarray(False)
    keys = jax.random.split(rng_key, (num_simulations, 4))
    for i in tqdm(range(num_simulations), "sbc", disable=not progress_bar, unit="fit"):
        prior_key, *others = keys[i]
        vector, data = simulator(prior_key)
        simulated = replace(target, call=with_data(target.call, data))
        try:
            groups = _fit(method, simulated, vector, quantities, num_samples, others)
        except (ValueError, ArithmeticError, RuntimeError) as error:
            errors.append(str(error))
            if len(errors) == i + 1 == _MAX_INITIAL_FAILURES:
                raise
            continue
        values = np.hstack([*groups.values()])
        moves = moves | (differ := varies(values))
        done[i] = uniformity.fractional_ranks(np.where(differ, values, 0), rng)

    names = np.repeat(list(groups), [x.shape[1] for x in groups.values()])[moves]
    parts = {str(n): slice(*np.flatnonzero(names == n)[[0, -1]] + [0, 1]) for n in names}
    simulations = [x[:, moves] for x in done.values()]
    truths = np.full((num_simulations, len(names)), np.nan)
    truths[list(done)] = [x[0] for x in simulations]
    ranks = {name: truths[:, part] for name, part in parts.items()}
    _test_ranks(simulations, parts, errors, rng, findings)
    _add_notes(target, simulations, findings)
    title = f"Calibration of {method.name}, {num_simulations} simulations"
    return Calibration(title, findings.stats, (*findings.problems,), (*findings.notes,), ranks)


def _prepare(
    model: Model,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    method: Method | None,
    batch_size: int | None,
) -> tuple[Method, Target]:
    """The method, and a target with its data in memory and its ``param`` sites held."""
    method, target = prepare(model, args, kwargs, method, batch_size, Runner())
    if target.temperature != 1:
        raise ModelError(
            "A tempered posterior is not that of the model's own draws, so even exact inference "
            "would fail. Take out `handlers.temper`."
        )
    if target.structure.names("observed"):
        bind_prior(model, args, kwargs, None, any_site=True)  # Refuses an improper prior.
    require_latents(target, "`sbc`")
    stored = {name: np.asarray(x) for name, x in target.call.arrays.items() if is_rows(x)}
    return method, replace(target, call=with_data(target.call, stored), frozen=(*target.params,))


def _sites(
    target: Target, sites: str | Iterable[str] | None, findings: Findings
) -> tuple[str, ...]:
    layout, valid = target.layout, target.structure.names("latent", "deterministic")
    if sites is None and is_network(target):
        findings.notes.append("A network's units can be permuted, so its weights are left out.")
        return tuple(name for name, part in layout.slices.items() if part.stop - part.start == 1)
    names = layout.names if sites is None else as_names(sites) or ()
    if unknown := [name for name in names if name not in valid]:
        raise ValueError(f"`sites` has {unknown[0]!r}, which is none of {list(valid)}.")
    return names


def _fit(
    method: Method,
    target: Target,
    vector: np.ndarray,
    quantities: Quantities,
    count: int,
    keys: list[jax.Array],
) -> dict[str, np.ndarray]:
    """The quantities at the truth, and under it those at the draws of a fit."""
    fit_key, truth_key, draw_key = keys
    truth = quantities.of_truth(target, vector, truth_key)
    if not np.isfinite(truth[LOG_LIKELIHOOD]).all():
        raise ValueError("A prior draw gives data whose density is not finite. Narrow the priors.")
    posterior = run(method, settle_start(target, {}), fit_key, Runner())
    if posterior.record.interrupted is not None:
        raise KeyboardInterrupt
    draws = quantities.of_posterior(posterior, draw_key, count)
    groups = {name: np.vstack([truth[name], x]) for name, x in draws.items()}
    if with_nan := [name for name, x in groups.items() if np.isnan(x).any()]:
        raise ValueError(f"The draws have NaN in {with_nan[0]!r}. Run `diagnose` on one fit.")
    return groups


def _test_ranks(
    simulations: list[np.ndarray],
    parts: dict[str, slice],
    errors: list[str],
    rng: np.random.Generator,
    findings: Findings,
) -> None:
    if errors:
        findings.flag(
            "failed_fits",
            f"{len(errors)} of {len(errors) + len(simulations)} fits failed, and have no ranks. "
            f"The first: {errors[0]}",
            "`prior_check` shows whether the prior draws extreme data.",
        )
    verdict = uniformity.compare(simulations, parts, rng)
    findings.stats |= {"p_value": verdict.p_value, "failed_fits": len(errors)}
    findings.stats["draws"] = float(np.median([len(x) - 1 for x in simulations]))
    scores = ndtri([x[0] for x in simulations])
    found: dict[str, list[str]] = {}
    for name, part in parts.items():
        findings.stats[f"{name}: error"] = float(np.sqrt(np.mean(scores[:, part] ** 2)))
        codes = _LIKELIHOOD_CODES if name == LOG_LIKELIHOOD else _CODES
        for shape in verdict.shapes[name]:
            code = codes.get(shape, "not_uniform")
            found.setdefault(code, []).append(f"{name} (too {shape})" if code == "biased" else name)
    for code, (message, advice) in _PROBLEMS.items():
        if code in found:
            findings.flag(code, f"{message}: {'; '.join(found[code])}.", advice)


def _add_notes(target: Target, simulations: list[np.ndarray], findings: Findings) -> None:
    notes = findings.notes
    if len(simulations) < _ENOUGH_SIMULATIONS:
        notes.append("So few simulations can miss a variance that is off by a factor of two.")
    if few := sum(len(x) <= _ENOUGH_DRAWS for x in simulations):
        notes.append(
            f"{few} fits gave under {_ENOUGH_DRAWS} independent draws, which weakens the test."
        )
    if target.params:
        notes.append(
            f"The `param` sites {list(target.params)} have no prior, so they kept their initial "
            "values in the simulations and in the fits."
        )
    if target.structure.processes("has_residuals"):
        notes.append("The data comes from the full GP, so the inducing points are tested too.")
    notes.append("This tests the method on the model's own data, and not the model on yours.")
