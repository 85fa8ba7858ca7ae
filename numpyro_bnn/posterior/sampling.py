"""`Posterior.sample`."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from numpyro_bnn.core.options import as_key, check_count, chosen_names
from numpyro_bnn.posterior import chunks
from numpyro_bnn.posterior.forward import on_training_data
from numpyro_bnn.posterior.shares import Share, shares

if TYPE_CHECKING:
    from numpyro_bnn.posterior.posterior import Posterior


def sample_sites(
    posterior: "Posterior", rng_key: jax.Array, num_samples: int, sites: Collection[str] | None
) -> dict[str, Any]:
    """See `Posterior.sample`. Members that have their own ``param`` sites take turns."""
    check_count("num_samples", num_samples)
    target, rng_key = posterior.target, as_key(rng_key)
    arrays = [name for name, x in target.params.items() if hasattr(x, "shape")]
    valid = (*target.structure.names("latent", "deterministic"), *arrays)
    names, forward = chosen_names("sites", sites, valid), on_training_data(target)
    each = forward.each_value(names)
    each.check(num_samples, "name the `sites` that you need")
    if posterior.kind == "ensemble" and target.params:
        parts = shares(posterior, rng_key, num_samples)
    else:
        parts = [Share(posterior, rng_key, int(num_samples))]
    total = len(parts) * parts[0].num_samples

    def found() -> Iterator[tuple[Any, Any]]:
        for i, (member, key, count) in enumerate(parts):
            vectors = chunks.Positions.drawn(member.distribution, key, count)
            own = replace(forward, params=member.target.params).each_value(names)
            for span, values in own.by_chunks(vectors, key):
                yield span if len(parts) == 1 else np.arange(i, total, len(parts))[span], values

    values = chunks.collect(found(), total)
    place = jax.device_put if chunks.is_small(num_samples * each.plan.numbers) else np.asarray
    return {name: place(chunks.part_of(values[name], slice(0, num_samples))) for name in names}
