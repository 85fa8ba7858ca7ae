"""Predicting a symbolic number of rows, as ``jax.export`` asks for."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.jaxpr.coupling import Reads
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.posterior.inputs.cautions import interaction
from numpyro_bnn._src.posterior.predictor.moments import Moments
from numpyro_bnn._src.runtime.compiled import eagerly

_TRIAL_ROWS = 12
_ADVICE = "Export the predictor for a fixed number of rows."


def has_symbolic_rows(x: Any) -> bool:
    """Whether ``x`` is being traced for any length."""
    return isinstance(x, jax.core.Tracer) and x.ndim > 0 and jax.export.is_symbolic_dim(x.shape[0])


def row_by_row(
    predictor: Callable[..., Moments], target: Target, site: str, args: Any, kwargs: Any
) -> Moments:
    """Predicts each row alone, since a model takes ``len(x)``, which such rows do not have."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    places = [i for i, x in enumerate(leaves) if has_symbolic_rows(x)]
    if len(sizes := {str(leaves[i].shape[0]) for i in places}) > 1:
        raise ValueError(f"Only the number of rows may be symbolic; got the sizes {sorted(sizes)}.")

    def together(leaves: list[Any]) -> Moments:
        args, kwargs = jax.tree.unflatten(tree, leaves)
        return predictor(*args, **kwargs)

    def alone(leaves: list[Any]) -> Moments:
        def one(row: dict[int, jax.Array]) -> Moments:
            found = together([row.get(i, x) for i, x in enumerate(leaves)])
            if found.mean.shape[:1] != (1,):
                raise ModelError(f"Site {site!r} does not have the rows first. {_ADVICE}")
            return Moments({n: x.squeeze(int(n == "means")) for n, x in found.items()})

        found = jax.vmap(one)({i: leaves[i][:, None] for i in places})
        return Moments({**found, "means": found.means.swapaxes(0, 1)})

    reads, cause, _ = interaction(target, site)
    if not cause:
        found = alone(leaves)
        is_sure = reads <= Reads.OWN_ROW or isinstance(target.call.model, EncodedModel)
        can_run = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(predictor))
        if is_sure or (can_run and _agree(together, alone, leaves)):
            return found
    raise ModelError(
        f"A row of site {site!r} {'depends' if cause else 'may depend'} on the others through "
        f"{cause or 'a loop, a draw or the like'}, so their number cannot be symbolic. {_ADVICE}"
    )


def _agree(first: Callable[..., Moments], second: Callable[..., Moments], leaves: Any) -> bool:
    """Whether two ways to predict agree on random inputs, where the program leaves a doubt."""
    rng = np.random.default_rng(0)
    traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}

    def random(x: Any) -> np.ndarray:
        shape = (_TRIAL_ROWS, *x.shape[1:]) if has_symbolic_rows(x) else x.shape
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return (rng.normal(size=shape) if is_float else rng.integers(2, size=shape)).astype(x.dtype)

    @jax.jit
    def both(own: dict[int, Any]) -> tuple[Moments, Moments]:
        filled = [own.get(i, x) for i, x in enumerate(leaves)]
        return first(filled), second(filled)

    signed = jax.tree.map(random, traced)
    for inputs in (signed, jax.tree.map(np.abs, signed)):  # A model may take logarithms.
        with eagerly():
            one, other = jax.device_get(both(inputs))
        if one.mean.shape != other.mean.shape:
            return False
        rounding = 1e-4 * np.max(np.abs(one.means), where=np.isfinite(one.means), initial=0)
        for name, x in one.items():
            spread = np.ptp(x[np.isfinite(x)]) if np.isfinite(x).any() else 0
            if not np.allclose(x, other[name], 0, 0.01 * spread + rounding, equal_nan=True):
                return False
    return True
