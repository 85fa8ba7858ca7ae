"""The features that the default network reads: softly clipped numbers, and waves of their ranks."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.models.tables.scalers import as_stored
from numpyro_bnn._src.nn.pytree import pytree

NUM_KNOTS = 33  # The quantiles between which a rank is interpolated.
MOST_WAVES = 4
_WAVES_IN_ALL = 160  # A wide table gets fewer for each column, to bound the cost of a step.
_CLIP = 2.5  # In standard deviations. Beyond it a feature grows as the logarithm.


@pytree("knots", "ranks", "means")
@dataclass(frozen=True, eq=False)
class Embedding:
    """Adds the features sqrt(2) cos(pi k u) / k, for k = 1, 2, ..., of each number's rank u.

    Normal weights on these make a random walk in the rank, whatever the column's skew. So a network
    can bend sharply where the rows are dense, and only the clipped number goes on beyond them.

    Attributes:
        counts: How many waves each feature has. An indicator has none.
        knots: Quantiles of each standardised feature that has waves.
        ranks: Their ranks, from 0 to 1.
        means: The mean of each wave over the training rows, which is taken off it.
    """

    counts: tuple[int, ...]
    knots: Any
    ranks: Any
    means: Any

    @classmethod
    def of(cls, x: np.ndarray, is_indicator: np.ndarray) -> "Embedding":
        """Returns the embedding of standardised features, in which a missing value is NaN."""
        most = min(MOST_WAVES, _WAVES_IN_ALL // max(np.sum(~is_indicator), 1))
        counts, knots, ranks, means = [], [], [], []
        for column, is_plain in zip(x.T, is_indicator, strict=True):
            known = np.sort(column[~np.isnan(column)])
            own = known[np.linspace(0, len(known) - 1, NUM_KNOTS * bool(len(known))).astype(int)]
            counts.append(0 if is_plain else int(np.clip(len(np.unique(own)) - 2, 0, most)))
            if counts[-1]:
                middles = np.searchsorted(known, own) + np.searchsorted(known, own, "right")
                knots.append(own)
                ranks.append((middles - middles[0]) / (middles[-1] - middles[0]))
                means.append(_waves(np.interp(known, own, ranks[-1]), counts[-1], np).mean(axis=0))
        shape = (len(knots), NUM_KNOTS)
        return cls(
            tuple(counts),
            np.reshape(knots, shape),
            np.reshape(ranks, shape),
            np.concatenate([[], *means]),
        )

    @property
    def sources(self) -> np.ndarray:
        """For each output, the feature that it comes from. The waves come last."""
        features = np.arange(len(self.counts))
        return np.append(features, np.repeat(features, self.counts))

    def __call__(self, x: Any) -> Any:
        """Embeds standardised features. A missing value gives zeros, which are the means."""
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in (x, self.knots))
        library: Any = jnp if is_traced else np
        knots, ranks, means = map(as_stored, (self.knots, self.ranks, self.means))
        is_known = ~library.isnan(x)
        x = library.where(is_known, x, 0)
        waves = [
            _waves(library.interp(x[:, i], knots[j], ranks[j]), self.counts[i], library)
            for j, i in enumerate(np.flatnonzero(self.counts))
        ]
        inner = library.clip(x, -_CLIP, _CLIP)
        clipped = inner + library.sign(x) * library.log1p(abs(x - inner))
        whole = library.hstack([clipped, *waves]) - library.pad(means, (len(self.counts), 0))
        return (whole * is_known[:, self.sources]).astype(jnp.result_type(float))


def _waves(ranks: Any, count: int, library: Any) -> Any:
    orders = np.arange(1, count + 1)
    return np.sqrt(2) * library.cos(np.pi * orders * ranks[:, None]) / orders
