"""Runs the core of the contract suite and the step benchmarks on JAX's default device.

Run it from a clone that has the `test` extra. Without `--data`, the steps are timed on made-up rows
of the same shape.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
DEVICES = "import jax; print('jax', jax.__version__, *(x.device_kind for x in jax.devices()))"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="holds Fashion-MNIST's `*-ubyte.gz` files")
    parser.add_argument("--repeats", default="7", help="timed runs of each contender")
    options = parser.parse_args()
    data = ["--data", options.data.resolve()] if options.data else ["--made-up"]
    rows = ["--only", "sgld", "sghmc", "ivon", "--repeats", options.repeats]
    stages = {
        "The device": ["-c", DEVICES],
        "The contract suite's core": ["-m", "pytest", "-q", "-m", "core", "--jax-defaults"],
        "The steps": [HERE / "peers.py", *data, *rows],
    }
    # The contenders share the device, so none may take most of its memory at the start.
    settings = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    failed = []
    for name, arguments in stages.items():
        print(f"\n{name}", flush=True)
        if subprocess.call([sys.executable, *arguments], cwd=HERE.parents[1], env=settings):
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
