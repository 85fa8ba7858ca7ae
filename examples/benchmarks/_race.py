"""Times contenders in turns, each in a process of its own, so that a slow spell hits them all."""

import contextlib
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

QUICK = {"num_steps": 4, "thinning": 2}


class Contender(NamedTuple):
    """A function that `_worker.py` runs. Those of a group share their data and take turns."""

    group: str
    function: str
    options: dict


def _start(contender, folder, options):
    module, name = contender.function.split(".")
    python = options.torch_python if module == "_torch_peers" else sys.executable
    given = contender.options
    given = given | {key: n for key, n in QUICK.items() if options.quick and key in given}
    worker = Path(__file__).with_name("_worker.py")
    command = [python, worker, module, name, folder, json.dumps(given)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _ask(name, process):
    process.stdin.write("\n")
    process.stdin.flush()
    if not (line := process.stdout.readline()):
        raise SystemExit(f"{name} failed.")
    return json.loads(line)


def _race(contenders, datasets, options):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        while datasets:  # Each is let go once it is saved.
            name, (x, y) = datasets.popitem()
            np.save(Path(folder) / f"{name}-x", x)
            np.save(Path(folder) / f"{name}-y", y)
        processes, runs = {}, {}
        for name, contender in contenders.items():
            process = stack.enter_context(_start(contender, folder, options))
            if "missing" in (first := _ask(name, process)):
                print(f"{name:24}skipped: no module {first['missing']}")
            else:
                processes[name], runs[name] = process, [first]
        for _ in range(1 if options.quick else options.repeats):
            for name, process in processes.items():
                runs[name].append(_ask(name, process))
    return runs


def steps(runs):
    """The seconds of a step in each timed run."""
    return np.array([run["step"] for run in runs[1:]])


def _describe(name, runs):
    times, first = 1e3 * steps(runs), runs[0]
    print(
        f"{name:24}{np.median(times):9.3f}{f'{times.min():.3f}-{times.max():.3f}':>18}"
        f"{first['compile']:11.1f}{np.median([run['rest'] for run in runs[1:]]):10.1f}"
        f"{first['peak']:9.0f}{sum(run['compiles'] for run in runs[1:]):12}",
        flush=True,
    )


def race_groups(contenders, datasets, options):
    """Prints a table, and returns the runs of each contender that is installed.

    The first run has the compile, and is not timed. ``datasets(group, options)`` gives the inputs
    and targets that a group reads, by name.
    """
    if options.quick:
        print("With --quick the data is made up and the runs are short: the times mean nothing.")
    print(f"jax {version('jax')}. Set-up is the rest of a repeated call: checks, warm-up, tuning.")
    print(
        f"{'':24}{'step, ms':>9}{'range':>18}{'compile, s':>11}{'set-up, s':>10}{'peak MB':>9}"
        f"{'recompiles':>12}"
    )
    results = {}
    for group in dict.fromkeys(contender.group for contender in contenders.values()):
        members = {name: x for name, x in contenders.items() if x.group == group}
        for name, runs in _race(members, datasets(group, options), options).items():
            _describe(name, results.setdefault(name, runs))
    return results
