"""The numbers whose ranks a calibration compares: site values, predictions and the likelihood."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import effective_sample_size

from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.weighting.missing import kept_entries
from numpyro_bnn._src.posterior import Draws, Posterior
from numpyro_bnn._src.posterior.evaluation import mixture
from numpyro_bnn._src.posterior.evaluation.forward import Forward, on_training_data
from numpyro_bnn._src.posterior.inputs.binding import Inputs
from numpyro_bnn._src.posterior.members import shares
from numpyro_bnn._src.runtime.compiled import compiled

LOG_LIKELIHOOD = "log likelihood"
MIN_DRAWS = 4  # The fewest draws that the true value is ranked among, however slow the chain.
_MAX_COLUMNS = 20  # The entries of a group that are ranked, so that a large site costs no more.
_ESS_DRAWS_FACTOR = 10  # Autocorrelation is measured on this many times the draws that are kept.

Groups = dict[str, np.ndarray]


class _Entries(NamedTuple):
    """Some entries of a site: its values, or its predictions on ``forward``'s inputs."""

    label: str
    site: Site
    indices: np.ndarray
    forward: Forward | None = None

    @classmethod
    def of(
        cls, label: str, site: Site, kept: np.ndarray | bool = True, forward: Forward | None = None
    ) -> "_Entries":
        """Chooses the entries at random, since a stride could share a period with an axis."""
        indices = np.flatnonzero(np.broadcast_to(kept, site.shape))
        chosen = np.random.default_rng(0).permutation(indices)[:_MAX_COLUMNS]
        return cls(label, site, np.sort(chosen), forward)

    def read(self, values: jax.Array) -> jax.Array:
        """Where each entry has a value for each class, the classes take turns."""
        table = jnp.reshape(values, (np.prod(self.site.shape, dtype=int), -1))
        return table[self.indices, np.arange(len(self.indices)) % table.shape[1]] * 1.0


@compiled
def _measure(
    training: Forward,
    values: list[_Entries],
    predictions: list[_Entries],
    vectors: jax.Array | np.ndarray,
    rng_key: jax.Array,
) -> dict[str, jax.Array]:
    def at(pair: tuple[jax.Array, jax.Array]) -> dict[str, jax.Array]:
        trace, total = training.trace(*pair), jnp.zeros(1)
        found = OrderedDict((x.label, x.read(trace[x.site.name]["value"])) for x in values)
        for entries in predictions:
            name, shape = entries.site.name, entries.site.shape
            each = (entries.forward or training).each_distribution((name,))
            base = each.fn(each.subject, *pair, each.sites)[name]
            stacked = jax.tree.map(lambda x: jnp.asarray(x)[None], base)
            mean, variance = mixture.moments(stacked, shape)
            found[f"mean of {entries.label}"] = entries.read(mean)
            if not base.support.is_discrete:
                found[f"variance of {entries.label}"] = entries.read(variance)
            if entries.forward is None:
                value = jnp.broadcast_to(trace[name]["value"], shape)
                kept = kept_entries(trace[name]["fn"], shape)[..., *(0,) * base.event_dim]
                log_probs = mixture.log_probs(stacked, value[None])
                total += jnp.where(kept, log_probs, 0).sum()
        found[LOG_LIKELIHOOD] = total
        return found

    return jax.lax.map(at, (vectors, jax.random.split(rng_key, len(vectors))))


class Quantities:
    """Functions of a position and the data, in named groups of a few columns.

    Args:
        target: The model.
        sites: The latent and deterministic sites whose values are among them.
        kept: By sample site, which entries no mask hides.
        new: By observed site, the new inputs that it is predicted on.
    """

    def __init__(
        self,
        target: Target,
        sites: tuple[str, ...],
        kept: Mapping[str, np.ndarray],
        new: Mapping[str, Inputs],
    ) -> None:
        by_name, observed = target.structure.by_name, target.structure.names("observed")
        self._values = [_Entries.of(n, by_name[n], kept.get(n, True)) for n in sites]
        self._fitted = [_Entries.of(f"{n}, training inputs", by_name[n], kept[n]) for n in observed]
        self._new = [
            _Entries.of(f"{n}, new inputs", x.site, True, x.forward) for n, x in new.items()
        ]

    def _at(
        self,
        target: Target,
        center: jax.Array | None,
        vectors: jax.Array | np.ndarray,
        rng_key: jax.Array,
    ) -> Groups:
        def moved(forward: Forward | None) -> Forward:
            assert forward is not None
            return replace(
                forward, call=replace(forward.call, given=target.as_given), center=center
            )

        predictions = self._fitted + [x._replace(forward=moved(x.forward)) for x in self._new]
        training = on_training_data(target, center)
        found = _measure(training, self._values, predictions, vectors, rng_key)
        return {name: np.asarray(x, float) for name, x in found.items()}

    def of_truth(self, target: Target, vector: np.ndarray, rng_key: jax.Array) -> Groups:
        """Their values, as one draw, at the position that made the target's data."""
        return self._at(target, None, vector[None], rng_key)

    def of_posterior(self, posterior: Posterior, rng_key: jax.Array, count: int) -> Groups:
        """Their values at up to ``count`` nearly independent draws, taken as `predict` does."""
        target, distribution = posterior.target, posterior.distribution
        if not isinstance(distribution, Draws):
            draws = [x.draw(on_training_data(target)) for x in shares(posterior, rng_key, count)]
            parts = [self._at(target, own.center, vectors, key) for own, vectors, key in draws]
            return {name: np.vstack([x[name] for x in parts]) for name in parts[0]}
        chains, length, size = distribution.values.shape
        thinning = -(-length // max(_ESS_DRAWS_FACTOR * count // chains, 1))
        values = distribution.values[:, ::thinning]
        found = self._at(target, None, values.reshape(-1, size), rng_key)
        total = chains * values.shape[1]
        # Two autocorrelation times apart, draws have a correlation of about 2%.
        apart = min(count, total, _ess(np.hstack([*found.values()]), chains) / 2)
        count = max(int(apart), min(chains, count), MIN_DRAWS)
        rows = ((np.arange(count) + 0.5) * total / count).astype(int)
        return {name: x[rows] for name, x in found.items()}


def varies(values: np.ndarray) -> np.ndarray:
    """Which columns differ between draws by more than rounding."""
    rounding = 32 * jnp.finfo(jnp.result_type(float)).eps
    with np.errstate(invalid="ignore"):
        least, most = values.min(axis=0), values.max(axis=0)
        return most - least > rounding * np.minimum(abs(least), abs(most))


def _ess(pooled: np.ndarray, chains: int) -> float:
    """The effective sample size that nine columns in ten reach."""
    pooled = pooled[:, np.isfinite(pooled).all(axis=0) & varies(pooled)]
    if len(pooled) < 8 * chains or not pooled.size:
        return np.inf
    with np.errstate(all="ignore"):
        ess = effective_sample_size(pooled.reshape(chains, -1, pooled.shape[1]))
    # An antithetic chain can make the estimate negative.
    return float(np.quantile(np.where(ess < 0, np.inf, np.nan_to_num(ess)), 0.1, method="lower"))
