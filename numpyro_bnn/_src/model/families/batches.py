"""Slicing, joining and rearranging distributions along the axes of their batch."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_bnn._src.model.families.wrappers import mask_of, parameters, unwrap

Shape = tuple[int, ...]


def rearranged(change: Callable[..., jax.Array], fn: dist.Distribution, shape: Shape) -> Any:
    """``fn`` with ``change`` of each parameter, whose first axes are the batch of that shape.

    Raises:
        NotImplementedError: The distribution's arguments do not all say which axes are its batch.
    """
    return joined(lambda xs: change(xs[0]), [fn], [shape])


def joined(join: Callable[[list[Any]], jax.Array], fns: list[Any], shapes: list[Shape]) -> Any:
    """As `rearranged`, for one distribution that is made of several of one family."""

    def of_arrays(arrays: list[Any], event_dim: int) -> jax.Array:
        events = [jnp.shape(x)[jnp.ndim(x) - event_dim :] for x in arrays]
        return join([*map(jnp.broadcast_to, arrays, map(tuple.__add__, shapes, events))])

    def of_parts(parts: list[Any], more: Shape = ()) -> Any:
        return joined(join, parts, [shape + more for shape in shapes])

    first = fns[0]
    if isinstance(first, dist.ExpandedDistribution):
        return of_parts([fn.base_dist for fn in fns])
    if isinstance(first, dist.Independent):
        count = first.reinterpreted_batch_ndims
        return of_parts([fn.base_dist for fn in fns], first.event_shape[:count]).to_event(count)
    if isinstance(first, dist.MaskedDistribution):
        count = first.event_dim - unwrap(first).event_dim
        own: list[Any] = [(mask_of(fn), fn.shape()[: len(fn.batch_shape) + count]) for fn in fns]
        masks = [jnp.broadcast_to(mask, shape) for mask, shape in own]
        inner = of_parts([unwrap(fn) for fn in fns], first.event_shape[:count])
        return inner.mask(of_arrays(masks, count)).to_event(count)
    if isinstance(first, dist.Delta):
        return dist.Delta(of_arrays([fn.v for fn in fns], first.event_dim), 0.0, first.event_dim)

    given, arguments = parameters(first), {}
    for name in inspect.signature(type(first).__init__).parameters:
        values = [getattr(fn, name, None) for fn in fns] if name != "self" else [None]
        if name == "component_distribution":
            arguments[name] = of_parts(values, (first.mixture_size,))
        elif name == "component_distributions":
            arguments[name] = [of_parts(list(parts)) for parts in zip(*values, strict=True)]
        elif isinstance(values[0], dist.Distribution):
            arguments[name] = of_parts(values)
        elif name in given:
            arguments[name] = of_arrays(values, first.arg_constraints[name].event_dim)
        elif name == "latent_scale":
            arguments[name] = of_arrays(values, 0)
        elif name == "total_count_max":
            arguments[name] = values[0]
        elif name not in (*first.arg_constraints, "self", "validate_args", "is_sparse", "support"):
            raise NotImplementedError(f"{type(first).__name__} has the argument `{name}`.")
    return type(first)(**arguments)
