"""Remembering what has been read from a model's traced program, for every target that has it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.sites import Structure
from numpyro_bnn._src.model.state.memo import Memo

T = TypeVar("T")


def once(call: Call, structure: Structure, key: Hashable, find: Callable[[], T]) -> T:
    """What ``find`` gives, which is asked once for each program and key."""
    if not call.fingerprint:
        return find()
    shapes = tuple((name, np.shape(x)) for name, x in call.data.items())
    return _memo_of(call.fingerprint, structure, shapes).recall(key, find)


@functools.lru_cache(maxsize=256)
def _memo_of(*program: Any) -> Memo:
    """It is found by the program's digest, and so keeps no model alive."""
    return Memo()
