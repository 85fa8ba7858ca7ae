"""Checks during a fit: validation scores, a callback, and early stopping."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from numpyro_bnn._src.algorithms.method import Snapshot, with_statistics
from numpyro_bnn._src.fit.validation import Validation
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.posterior import with_record
from numpyro_bnn._src.runtime.runner import Runner


@dataclass(frozen=True, eq=False)
class Progress:
    """What the ``callback`` of `fit` is given, about twenty times in a fit.

    Attributes:
        step: The number of steps taken.
        scores: The scores on the ``validation`` rows, if there are any: ``"nll"``, the negative log
            density of a row, and as a rule ``"accuracy"`` or ``"rmse"``.
        history: ``"step"`` and each score, as arrays over all the checks so far.
        posterior: The posterior so far. Laplace computes its curvature only if you read this.
    """

    step: int
    scores: dict[str, float]
    history: dict[str, np.ndarray] = field(repr=False)
    _snapshot: Snapshot = field(repr=False)

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior so far."""
        posterior, whole = self._snapshot
        return posterior if whole is None else whole()


@dataclass(frozen=True)
class EarlyStopping:
    """A ``callback`` for `fit` that stops once the validation NLL no longer falls.

    `fit` then returns the posterior of the best check. So it does if the fit runs to its end.

    Args:
        patience: How many checks in a row may fail to beat the best. The default is 5, which is a
            quarter of a fit.
    """

    patience: int = 5

    def __post_init__(self) -> None:
        check_count("patience", self.patience)

    def __call__(self, progress: Progress) -> bool:
        """Whether to stop at ``progress``."""
        nll = np.nan_to_num(progress.history["nll"], nan=np.inf)
        return bool(len(nll) - 1 - nll.argmin() >= self.patience)


Callback = Callable[[Progress], Any]


class _Stopped(Exception):
    """Ends a fit from inside its loop."""


class Watch:
    """The `Monitor` of one fit, or of one member of an ensemble.

    ``restore`` takes any padding out of the posteriors that it shows and keeps.
    """

    def __init__(
        self,
        validation: Validation | None,
        callback: Callback | None,
        restore: Callable[[Posterior], Posterior],
    ) -> None:
        if callback is not None and (isinstance(callback, type) or not callable(callback)):
            raise ValueError(
                "`callback` must be a function of one argument, or an instance such as "
                f"`EarlyStopping()`; got {callback!r}."
            )
        if isinstance(callback, EarlyStopping) and validation is None:
            raise ValueError("`EarlyStopping` needs rows to score. Pass `validation` to `fit`.")
        self._validation, self._callback, self._restore = validation, callback, restore
        self._rows: list[dict[str, float]] = []
        self._kept: Progress | None = None  # What is returned if the fit stops now.
        self._steps = 0

    def watching(self, work: Callable[[Runner], Posterior], runner: Runner) -> Posterior:
        """Runs a method under a watch of its own, and checks its result too."""
        own, is_stopped = Watch(self._validation, self._callback, self._restore), False
        try:
            posterior = work(replace(runner, monitor=own))
            own._record(own._steps or _length(posterior), Snapshot(posterior))
        except _Stopped:
            is_stopped = True
        assert own._kept is not None
        self._steps = max(self._steps, int(own._rows[-1]["step"]))
        is_early = is_stopped or own._kept.step < own._rows[-1]["step"]
        history = own._history() if self._validation else None
        stopped = own._kept.step if is_early else None
        return with_record(own._kept.posterior, validation=history, stopped=stopped)

    def check(self, step: int, so_far: Callable[[], Snapshot | None] | None) -> Mapping[str, float]:
        """See `Monitor`."""
        self._steps = step
        if so_far is None or (snapshot := so_far()) is None:
            return {}
        if self._record(step, snapshot._replace(posterior=with_statistics(snapshot.posterior))):
            raise _Stopped
        return {name: x for name, x in self._rows[-1].items() if name != "step"}

    def _history(self) -> dict[str, np.ndarray]:
        return {name: np.array([row[name] for row in self._rows]) for name in self._rows[0]}

    def _record(self, step: int, snapshot: Snapshot) -> bool:
        """Scores a snapshot, and returns whether the callback asks to stop."""
        posterior, whole = snapshot
        snapshot = Snapshot(self._restore(posterior), whole and (lambda: self._restore(whole())))
        scores = self._validation.scores(snapshot.posterior) if self._validation else {}
        self._rows.append({"step": step, **scores})
        progress, kept = Progress(step, scores, self._history(), snapshot), self._kept
        keeps_best = isinstance(self._callback, EarlyStopping) and kept is not None
        if not (
            keeps_best and kept and kept.scores["nll"] < np.nan_to_num(scores["nll"], nan=np.inf)
        ):
            self._kept = progress
        answer = self._callback(progress) if self._callback else False
        return np.ndim(answer) == 0 and np.asarray(answer).dtype == bool and bool(answer)


def _length(posterior: Posterior) -> int:
    return 0 if posterior.history is None else np.shape(posterior.history)[-1]
