"""A digest of a traced program, by which compiled code and checkpoints are recognised."""

import functools
import hashlib
import re
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

_DIGESTS: dict[int, str] = {}  # Of the JAX arrays that are alive, by identity.
_OUTLINES: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def array_digest(value: Any) -> str:
    """A digest of an array's bytes. That of a JAX array, which cannot change, is computed once."""
    if id(value) in _DIGESTS:
        return _DIGESTS[id(value)]
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key)
    array = np.ascontiguousarray(jax.random.key_data(value) if is_key else value)
    digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
    if isinstance(value, jax.Array):
        _DIGESTS[id(value)] = digest
        weakref.finalize(value, _DIGESTS.pop, id(value), None)
    return digest


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    for eqn in jaxpr.eqns:
        yield from (var.val for var in eqn.invars if isinstance(var, Literal))
        for param in eqn.params.values():
            yield from getattr(param, "consts", ())
        for inner in jaxprs_in_params(eqn.params):
            yield from _constants(inner)


def _outline(value: Any) -> str:
    """A program or a parameter as text. JAX's own printer takes longer than the trace does."""
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return f"({','.join(map(_outline, value))})"
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        is_wrapped = hasattr(value, "debug_info")  # A custom derivative, which JAX calls later.
        return value.debug_info.func_name if is_wrapped else re.sub("0x[0-9a-f]+", "", str(value))
    jaxpr, numbers = getattr(value, "jaxpr", value), dict[int, int]()

    def named(variables: Any) -> list[Any]:
        return [
            (
                -1 if isinstance(x, Literal) else numbers.setdefault(id(x), len(numbers)),
                _type(x.aval),
            )
            for x in variables
        ]

    if jaxpr not in _OUTLINES:
        lines: list[Any] = [named([*jaxpr.constvars, *jaxpr.invars])]
        for eqn in jaxpr.eqns:
            params = [(name, _outline(x)) for name, x in sorted(eqn.params.items())]
            lines.append((eqn.primitive.name, named(eqn.invars), named(eqn.outvars), params))
        text = str([*lines, named(jaxpr.outvars)])
        _OUTLINES[jaxpr] = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
    return _OUTLINES[jaxpr]


@functools.lru_cache(maxsize=4096)
def _type(aval: Any) -> str:
    return aval.str_short()


def fingerprint(closed: Any) -> str:
    """A digest of a closed jaxpr and of every constant in it."""
    digest = hashlib.blake2b(_outline(closed).encode(), digest_size=16)
    for value in _constants(closed):
        is_traced = isinstance(value, jax.core.Tracer)
        digest.update((str(id(value)) if is_traced else array_digest(value)).encode())
    return digest.hexdigest()
