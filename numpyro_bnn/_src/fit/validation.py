"""The scores of a fit on validation rows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp

from numpyro_bnn._src.model.derived import holdout
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.pointwise import log_likelihoods

_NUM_SAMPLES = 16  # Every check takes the same key, so their differences are less noisy than each.


class Validation:
    """Rows that are checked once, and then score any posterior of a target.

    Args:
        target: The fit's own target.
        rows: The argument ``validation`` of `fit`.
        model_kwargs: The keyword arguments of the fit, which serve unless ``rows`` has others.
        rng_key: Chooses the draws.
    """

    def __init__(
        self, target: Target, rows: Any, model_kwargs: Mapping[str, Any] | None, rng_key: jax.Array
    ) -> None:
        if not isinstance(rows, tuple | list | Mapping) or not len(rows):
            raise ValueError(
                "`validation` must hold the model's arguments for other rows, as a tuple `(x, y)` "
                f"or a dict by name; got {type(rows).__name__}."
            )
        if not target.likelihood:
            raise ValueError("`validation` needs a likelihood site. Name one in `likelihood`.")
        args, kwargs = ((), rows) if isinstance(rows, Mapping) else (tuple(rows), {})
        kept = {name: x for name, x in (model_kwargs or {}).items() if name not in kwargs}
        if by_row := [
            name for name in kept if name in target.call.of_length(target.num_observations)
        ]:
            raise ValueError(
                f"`{by_row[0]}` has an entry for each training row. Give `validation` as a dict "
                "of all the model's arguments by name, with that one for the validation rows."
            )
        self._args, self._kwargs, self._key = args, {**kept, **kwargs}, rng_key
        try:
            self._held_out = holdout.on_arguments(target, args, self._kwargs)
        except ValueError as error:
            raise type(error)(f"In `validation`: {error}") from error
        site, *others = (self._held_out.structure.by_name[name] for name in target.likelihood)
        self._site, self._labels = site.name, None
        self._weights: np.ndarray | None = None
        if isinstance(target.call.model, EncodedModel):
            self._labels = args[1] if args[1:] else kwargs.get(site.source or "y")
            if "weights" in self._held_out.call.data:
                self._weights = np.asarray(self._held_out.call.data["weights"])
        elif (
            site.source and not others and self._held_out.call.data[site.source].shape == site.shape
        ):
            self._labels = np.asarray(self._held_out.call.data[site.source])

    def scores(self, posterior: Posterior) -> dict[str, float]:
        """The NLL of a row, with the accuracy or the RMSE if one argument holds the labels."""
        count = min(_NUM_SAMPLES, posterior.default_num_samples)
        if self._labels is None:
            each = log_likelihoods(posterior, self._held_out, self._key, count)
            return {"nll": float(np.log(len(each)) - logsumexp(each, axis=0).mean())}
        options: dict[str, Any] = {"site": self._site, "model_kwargs": self._kwargs}
        prediction = posterior.predict(self._key, *self._args, num_samples=count, **options)
        value, kept = prediction._observed(self._labels)
        rows = kept.any(axis=tuple(range(1, kept.ndim)))
        weights = np.ones(rows.shape) if self._weights is None else self._weights

        def mean(values: np.ndarray, kept: np.ndarray) -> float:
            each = np.broadcast_to(weights, values.T.shape).T
            return float(np.average(values[kept], weights=each[kept]))

        scores = {"nll": -mean(prediction.log_prob(self._labels), rows)}
        if prediction.is_classification:
            scores["accuracy"] = mean(prediction.probs.argmax(axis=-1) == value, kept)
        elif not prediction._is_censored:
            scores["rmse"] = np.sqrt(mean((prediction.mean - value) ** 2, kept))
        return {name: float(x) for name, x in scores.items()}
