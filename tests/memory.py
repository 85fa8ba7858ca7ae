"""Measuring what a call allocates."""

import tracemalloc


def traced_peak(fn):
    """The result of ``fn``, and the most bytes that NumPy held while it ran."""
    tracemalloc.start()
    try:
        return fn(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
