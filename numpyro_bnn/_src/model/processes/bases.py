"""What gives the whitened values of Gaussian processes their meaning."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.processes.messages import Processes, Record
from numpyro_bnn._src.model.target import Target, moves
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Position


def _whitened(target: Target, position: Position) -> list[Record]:
    handler = Processes()
    run(target.call, constraining(target.params | position), processes=handler)
    pairs = zip(handler.records, target.structure.processes(), strict=True)
    return [record for record, site in pairs if site.process and site.process.is_whitened]


def _sites_behind(target: Target, read: Callable[[Record], Any]) -> tuple[str, ...]:
    if not target.structure.processes("is_whitened"):
        return ()

    def values(position: Position) -> list[Any]:
        found = [read(record) for record in _whitened(target, position)]
        return [x for x in jax.tree.leaves(found) if isinstance(x, jax.Array)]

    names = target.structure.names("latent", "param")
    return tuple(name for name in names if moves(target, values, name))


def kernel_sites(target: Target) -> tuple[str, ...]:
    """The fitted sites that the kernel of a whitened GP reads."""
    return _sites_behind(target, lambda record: record.state.kernel)


def covariance_sites(target: Target) -> tuple[str, ...]:
    """Those, and the sites that move such a GP's inputs or inducing points."""
    return _sites_behind(target, lambda record: (record.covariance(), record.state.inputs))


@compiled
def _bases(target: Target) -> list[Any]:
    position = target.layout.unravel(jnp.full(target.layout.size, 0.3))
    return [jax.tree.leaves((x.state.kernel, x.state.inputs)) for x in _whitened(target, position)]


def require_same_bases(target: Target, other: Target) -> None:
    """Refuses two targets in which the same whitened values stand for different functions."""
    if sites := target.structure.processes("is_whitened"):
        for site, first, second in zip(sites, _bases(target), _bases(other), strict=True):
            if not all(np.allclose(a, b, 1e-5, 0) for a, b in zip(first, second, strict=True)):
                raise ModelError(
                    f"The kernel, inducing points or domain behind site {site.name!r} change with "
                    "the data, so one posterior cannot serve both sets. Give them fixed values."
                )
