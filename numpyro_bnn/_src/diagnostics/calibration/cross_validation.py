"""Cross-validation by fitting again, where importance sampling cannot stand in for that.

Rows are left out by a mask, so every fit has the same shapes and one compiled program. The latent
values of a row, group or step that is left out then have their prior as their posterior.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from scipy.special import logsumexp
from tqdm.auto import tqdm

from numpyro_bnn._src.diagnostics.arviz.elpd import elpd_data
from numpyro_bnn._src.fit.fit import fit
from numpyro_bnn._src.model.checks.training import STOCHASTIC
from numpyro_bnn._src.model.derived.masked import mask_name, masked, with_mask
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.weighting.factors import warn_of_factors
from numpyro_bnn._src.options import as_key, check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.evaluation.forward import Forward, on_training_data
from numpyro_bnn._src.posterior.evaluation.growth import by_row
from numpyro_bnn._src.posterior.members import shares
from numpyro_bnn._src.posterior.pointwise import Pointwise
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Model, Position

_GAUSSIAN = (dist.Normal, dist.LogNormal, dist.MultivariateNormal, dist.GaussianRandomWalk)
_LEAST_ESS = 10  # Of the weights by which the steps of a block inform the draws.


def kfold(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    num_folds: int = 5,
    groups: ArrayLike | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **fit_options: Any,
) -> Any:
    """Scores each row under a fit that has left out its fold, for ``az.compare``.

    Use it where ``az.loo`` warns of high Pareto k, as it often does on networks. The rows are the
    first axis of the likelihood sites. Give all the models that you compare the same key, so that
    they meet the same folds.

    Args:
        model: A NumPyro model.
        rng_key: A JAX key, which chooses the folds and the fits.
        *args: The model's positional arguments, labels included.
        num_folds: The number of fits. The default is 5.
        groups: A label for each row. Rows of one label are then left out together, which scores
            predictions for new groups. With as many folds as groups, each is left out alone.
        model_kwargs: The model's keyword arguments, by default none.
        progress_bar: Whether to show the progress through the folds, as by default.
        **fit_options: Further options for `fit`, such as ``method``.

    Returns:
        ArviZ's ``ELPDData``, with the log predictive density of each row that no mask hides.

    Examples:
        >>> import arviz as az, jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> options = {"method": bnn.methods.laplace(), "progress_bar": False}
        >>> line = bnn.diagnostics.kfold(model, key, x, 2 * x, **options)
        >>> cubic = bnn.diagnostics.kfold(model, key, x**3, 2 * x, **options)
        >>> az.compare({"line": line, "cubic": cubic}).index[0]
        'line'

    References:
        Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
        cross-validation and WAIC".
    """
    check_count("num_folds", num_folds, 2)
    refits = _Refits(model, as_key(rng_key), args, model_kwargs, progress_bar, fit_options)
    labels = np.arange(refits.size) if groups is None else np.asarray(groups)
    if labels.shape != (refits.size,) or np.any(labels != labels):
        raise ValueError(
            f"`groups` must have a label for each of the {refits.size} rows, none of them missing; "
            f"got shape {labels.shape}."
        )
    # Numbered by first appearance, so that the folds do not depend on how the labels are spelled.
    numbers: dict[Any, int] = {}
    group = np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])
    if num_folds > len(numbers):
        what = "rows" if groups is None else "groups"
        raise ValueError(f"`num_folds` is {num_folds}, but there are only {len(numbers)} {what}.")
    order = np.random.default_rng(np.asarray(jax.random.key_data(refits.rng_key)))
    fold = order.permutation(len(numbers))[group] % num_folds
    scores = np.array(
        [
            _log_mean(refits.log_likelihood(posterior, fold != i, np.flatnonzero(fold == i)))
            for i, posterior in enumerate(refits.each([fold != i for i in range(num_folds)]))
        ]
    )
    held_out = scores[fold, np.arange(refits.size)]
    fitted = (scores.sum(axis=0) - held_out) / (num_folds - 1)
    return refits.result(np.arange(refits.size), held_out, fitted, n_folds=num_folds)


def leave_future_out(
    model: Model,
    rng_key: jax.Array,
    *args: Any,
    start: int | None = None,
    num_folds: int = 10,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **fit_options: Any,
) -> Any:
    """Scores each step of a series given only the steps before it, for ``az.compare``.

    The steps are the first axis of the likelihood sites. Those from ``start`` on are divided into
    blocks, and the model is fitted to all that comes before each block. Within a block, the draws
    are weighted by the steps that they have passed, and a warning says if too few are left.

    Args:
        model: A NumPyro model.
        rng_key: A JAX key, which chooses the fits.
        *args: The model's positional arguments, with the whole series.
        start: The first step that is scored, by default the middle one. A negative number counts
            from the end.
        num_folds: The number of blocks, and so of fits. The default is 10.
        model_kwargs: The model's keyword arguments, by default none.
        progress_bar: Whether to show the progress through the blocks, as by default.
        **fit_options: Further options for `fit`, such as ``method``.

    Returns:
        ArviZ's ``ELPDData``, with the log predictive density of each step that is scored.

    References:
        Bürkner, Gabry and Vehtari (2020), "Approximate leave-future-out cross-validation for
        Bayesian time series models".
    """
    check_count("num_folds", num_folds)
    refits = _Refits(model, as_key(rng_key), args, model_kwargs, progress_bar, fit_options)
    steps = np.arange(refits.size)
    start = refits.size // 2 if start is None else start
    if not isinstance(start, int | np.integer) or not 0 < abs(start) < refits.size:
        raise ValueError(f"`start` must lie within the series' {refits.size} steps; got {start!r}.")
    blocks = np.array_split(scored := steps[start:], min(num_folds, len(scored)))
    masks = [steps < block[0] for block in blocks]
    held_out, least = list[float](), np.inf
    for block, posterior in zip(blocks, refits.each(masks), strict=True):
        if refits.ties_rows:
            each = np.stack(
                [refits.log_likelihood(posterior, steps < i, [i])[:, i] for i in block], 1
            )
        else:
            each = refits.log_likelihood(posterior, steps < block[0])[:, block]
        weights = np.cumsum(each, axis=1) - each
        held_out.extend(_log_mean(weights + each) - _log_mean(weights))
        is_single = len(each) == 1  # A point estimate has nothing to weight.
        ess = len(each) * np.exp(2 * _log_mean(weights) - _log_mean(2 * weights))
        least = least if is_single else min(least, ess.min())
    if least < _LEAST_ESS:
        warnings.warn(
            f"By the end of a block only {least:.1f} draws count, so the scores are too low. Raise "
            f"`num_folds`; at {len(scored)} each step has a fit of its own.",
            stacklevel=2,
        )
    fitted = _log_mean(refits.log_likelihood(posterior, steps < blocks[-1][0]))[scored]
    origins = np.array([block[0] for block in blocks])
    scheme = {"forecast_horizon": 1, "min_observations": int(scored[0])}
    return refits.result(
        scored, np.array(held_out), fitted, **scheme, refits=origins, n_refits=len(blocks)
    )


def _log_mean(values: np.ndarray) -> np.ndarray:
    return logsumexp(values, axis=0) - np.log(len(values))


@compiled
def _slopes(target: Target, rng_key: jax.Array) -> Position:
    """The gradient of the log-likelihood at a starting point."""
    return jax.grad(lambda x: target.log_density(x).log_likelihood)(target.init(rng_key))


class _Refits:
    """Fits of one model to different rows.

    Attributes:
        size: The number of rows.
        ties_rows: Whether a row's density at a draw depends on which other rows are kept.
    """

    def __init__(
        self,
        model: Model,
        rng_key: jax.Array,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        progress_bar: bool,
        options: Mapping[str, Any],
    ) -> None:
        if refused := sorted({"checkpoint", "validation"} & set(options)):
            raise ValueError(f"Cross-validation takes no `{refused[0]}`.")
        admits = method.admits if (method := options.get("method")) else STOCHASTIC
        target = Target.from_model(
            model,
            *args,
            model_kwargs=kwargs,
            likelihood=options.get("likelihood"),
            full_batch=True,
            admits=admits,
        )
        structure = target.structure
        sizes = {name: structure.by_name[name].shape[:1] for name in target.likelihood}
        if len(set(sizes.values())) != 1 or not all(sizes.values()):
            raise ModelError(
                f"The likelihood sites must have the same rows, but their first axes are {sizes}. "
                "Name those to cross-validate in `likelihood`."
            )
        warn_of_factors(structure, target.likelihood, "its rows are never left out", stacklevel=4)
        (self.size,), self.rng_key = next(iter(sizes.values())), rng_key
        self.ties_rows = bool(structure.enumerated or structure.processes("is_integrated"))
        self._model, self._args = masked(model, target.likelihood), (args, dict(kwargs or {}))
        self._progress_bar, self._options = progress_bar, options

    def each(self, masks: list[np.ndarray]) -> Iterator[Posterior]:
        """A fit to the rows of each mask."""
        for i, kept in enumerate(tqdm(masks, "folds", disable=not self._progress_bar)):
            args, kwargs = with_mask(self._model, *self._args, kept)
            key = jax.random.fold_in(self.rng_key, i)
            posterior = fit(
                self._model, key, *args, model_kwargs=kwargs, progress_bar=False, **self._options
            )
            self._warn_of_unread_values(posterior)
            yield posterior

    def _keeping(self, target: Target, kept: np.ndarray) -> Target:
        arrays = target.call.arrays | {mask_name(self._model): jax.device_put(kept)}
        return replace(target, call=replace(target.call, arrays=arrays))

    def _warn_of_unread_values(self, posterior: Posterior) -> None:
        """Warns if the fit cannot give a left-out group's or step's latent values their prior."""
        target, record = posterior.target, (posterior.members or [posterior])[0].record
        sites = [target.structure.by_name[name] for name in target.layout.names]
        names = [
            site.name
            for site in sites
            if site.plates or site.is_scanned or site.family is dist.GaussianRandomWalk
            if record.is_point or not (record.is_chain or site.family in _GAUSSIAN)
        ]
        if not names:
            return
        whole = self._keeping(target, np.ones(self.size, bool))
        of_kept, of_all = jax.device_get([_slopes(x, self.rng_key) for x in (target, whole)])
        if unread := [n for n in names if np.any((of_kept[n] == 0) & (of_all[n] != 0))]:
            warnings.warn(
                f"Only rows that are left out read some values of site {unread[0]!r}, and "
                f"{posterior.method} cannot spread those over their prior, so the scores may be "
                "far too low. Leave out `method`, or use a sampler.",
                stacklevel=4,
            )

    def log_likelihood(
        self, posterior: Posterior, kept: np.ndarray, wanted: Iterable[Any] = ()
    ) -> np.ndarray:
        """The log density by draw and row. That of each ``wanted`` row is given those ``kept``."""
        target, structure = posterior.target, posterior.target.structure
        whole = self._keeping(target, np.ones(self.size, bool))
        entries = sum(math.prod(structure.by_name[name].points) for name in target.likelihood)
        if not structure.enumerated or entries == self.size:
            exact = tuple(site.name for site in structure.processes("is_integrated"))
            given = on_training_data(self._keeping(target, kept), None, exact)
            return self._by_row(posterior, whole, given)

        # A row's entries share classes, so they are scored together.
        def in_order(own: Target) -> np.ndarray:
            return self._by_row(posterior, own, replace(on_training_data(own), is_sequential=True))

        names = [name for name in structure.enumerated if not structure.by_name[name].is_scanned]
        differences, rows = {}, np.arange(self.size)
        if tuple(by_row(target, names)) != structure.enumerated:  # They tie the rows too.
            without = in_order(self._keeping(target, kept)).sum(1)
            for i in wanted:
                differences[i] = (
                    in_order(self._keeping(target, kept | (rows == i))).sum(1) - without
                )
        found = in_order(whole)
        for i, difference in differences.items():
            found[:, i] = difference
        return found

    def _by_row(self, posterior: Posterior, target: Target, given: Forward) -> np.ndarray:
        parts = []
        for share in shares(posterior, self.rng_key, None):
            forward, vectors, key = share.lazily(on_training_data(target))
            points = Pointwise(target, forward, vectors, key, share.lazily(given)[0])
            each = [x.reshape(*x.shape[:2], -1).sum(2) for x in points.log_likelihood.values()]
            parts.append(np.sum(each, axis=0, dtype=float))
        self._counts = np.any([x.reshape(self.size, -1).any(1) for x in points.kept.values()], 0)
        self._num_samples = sum(map(len, parts))
        return np.vstack(parts)

    def result(self, rows: np.ndarray, held_out: Any, fitted: Any, **scheme: Any) -> Any:
        """The scores of those of the rows that the model itself does not mask."""
        own = self._counts[rows]
        return elpd_data(rows[own], held_out[own], fitted[own], self._num_samples, **scheme)
