"""One contender in a process of its own. It needs only NumPy, so any interpreter can run it.

A contender is a function of a folder of arrays. It returns a function that does one whole run and
gives that run's seconds a step and its number of timed steps. Each line on standard input asks for
a run, and is answered by a line of JSON.
"""

import contextlib
import importlib
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np

BATCH = 128


def arrays(folder, name, on_disk=False):
    """The inputs and targets that `_race.py` has saved under a name."""
    mode = "r" if on_disk else None
    return [np.load(Path(folder) / f"{name}-{part}.npy", mmap_mode=mode) for part in "xy"]


def peak_megabytes():
    """The most memory that this process has held."""
    with contextlib.suppress(OSError):  # On Linux `ru_maxrss` starts from the parent's.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def clocked(run, num_steps):
    """The contender whose whole ``run`` is ``num_steps`` steps."""

    def timed():
        started = time.perf_counter()
        run()
        return (time.perf_counter() - started) / num_steps, num_steps

    return timed


def compile_log():
    """A list that gets the name and seconds of each of JAX's steps towards a compiled program."""
    log = []
    if jax := sys.modules.get("jax"):
        jax.monitoring.register_event_time_span_listener(
            lambda event, start, end, **_: log.append((event.rpartition("/")[2], start, end))
        )
    return log


def covered(spans):
    """The seconds that lie in some span. Traces nest."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def main():
    module, name, folder, options = sys.argv[1:]
    try:
        make = getattr(importlib.import_module(module), name)
        log, run = compile_log(), make(folder, **json.loads(options))
    except ModuleNotFoundError as error:
        input()
        print(json.dumps({"missing": error.name}), flush=True)
        return
    for _ in sys.stdin:
        started = time.perf_counter()
        step, num_steps = run()
        result = {
            "step": step,
            "rest": time.perf_counter() - started - step * num_steps,
            "compile": covered(span[1:] for span in log),
            "compiles": sum(span[0] == "backend_compile_duration" for span in log),
            "peak": peak_megabytes(),
        }
        log.clear()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
