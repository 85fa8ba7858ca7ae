"""One fit on one device and on a mesh of two: how much faster is it, and is it the same?

On a CPU a device is no core: one device uses them all. So one device is also timed on a single
core, which is what each of the two then has. Times are the least of the fits after the first.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import _fashion
import jax
import numpy as np

import numpyro_bnn as bnn
from numpyro_bnn import methods

# The cores, and the devices.
MACHINES = {"one core": (1, 1), "one device": (2, 1), "two devices": (2, 2)}


def fits(steps):
    """By axis of the mesh: the hidden units, the method and the rows of a batch."""
    return {
        "chains": (32, methods.sgld(num_steps=20 * steps, num_samples=20, num_chains=2), 128),
        "members": (32, methods.ensemble(methods.ivon(num_steps=20 * steps), num_members=2), 128),
        "rows": (256, methods.ivon(num_steps=steps), 2048),
    }


def measure(cores, devices, options):
    """By axis: the seconds of a fit, and its predictions with their spread."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    jax.config.update("jax_num_cpu_devices", devices)
    x, y = _fashion.pixels(options.data, options.quick)
    x, y, key, found = _fashion.standardized(x[:20_000]), y[:20_000], jax.random.key(0), {}
    for axis, (width, method, batch_size) in fits(10 if options.quick else 200).items():
        model, seconds = partial(_fashion.model, width=width), []
        mesh = jax.make_mesh((devices,), (axis,)) if devices > 1 else None
        settings = {"method": method, "batch_size": batch_size, "mesh": mesh}
        for _ in range(2 if options.quick else 4):
            started = time.perf_counter()
            posterior = bnn.fit(model, key, x, y, progress_bar=False, **settings)
            seconds.append(time.perf_counter() - started)
        prediction = posterior.predict(key, x[:1000])
        found[axis] = min(seconds[1:]), prediction.probs
    return found


def main():
    options, results = _fashion.parser(__doc__, quick=True).parse_args(), {}
    for name, machine in MACHINES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(measure, *machine, options).result()
    print(f"| Axis | Seconds: {' | '.join(MACHINES)} | Speed-ups | Largest gap in a probability |")
    for axis in results["one device"]:
        seconds, probs = zip(*(results[name][axis] for name in MACHINES), strict=True)
        times = " | ".join(f"{x:.1f}" for x in seconds)
        gains = ", ".join(f"{x / seconds[-1]:.2f}" for x in seconds[:-1])
        print(f"| {axis} | {times} | {gains} | {np.abs(probs[2] - probs[1]).max():.1g} |")


if __name__ == "__main__":
    main()
