"""Finding the sites that set the width of other sites' priors."""

from typing import Any

import jax

from numpyro_bnn.core.families import parameters, unwrap
from numpyro_bnn.core.jaxprs import depends_on
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Position


def prior_scale_sites(target: Target) -> tuple[str, ...]:
    """The latent and ``param`` sites on which another site's prior depends, other than by its mean.

    The joint density grows without bound as such a scale and the values under it shrink together,
    so no optimiser may move them freely.
    """
    shapes = jax.eval_shape(lambda t: t.params | t.init(jax.random.key(0)), target)

    def widths(moved: Position, skipped: str | None) -> list[Any]:
        position = jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), shapes) | moved
        terms = target.terms(position)
        return [
            value
            for name in target.layout.names
            if name != skipped
            for key, value in _parameters(unwrap(terms[name].fn)).items()
            if key != "loc"
        ]

    if not depends_on(lambda moved: widths(moved, None), shapes):
        return ()
    return tuple(
        name
        for name in target.structure.names("latent", "param")
        if depends_on(lambda moved, name=name: widths(moved, name), {name: shapes[name]})  # type: ignore[misc]
    )


def _parameters(base: Any) -> dict[str, Any]:
    """Includes the scales of affine transforms, as in a site built for `TransformReparam`."""
    affine = [t.scale for t in getattr(base, "transforms", ()) if hasattr(t, "scale")]
    return parameters(base) | {f"transform {i}": scale for i, scale in enumerate(affine)}
