"""The command line that the examples share."""

import argparse
from pathlib import Path

import jax


def parse(description, data=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the files")
    parser.add_argument("--quick", action="store_true", help="few rows and steps: a smoke test")
    if data:
        parser.add_argument("--data", type=Path, help=f"the folder that holds {data}")
    options = parser.parse_args()
    if data and options.data and not (options.data / data).is_file():
        parser.error(f"{options.data} has no {data}; docs/examples.md says where to get it")
    if options.quick:
        jax.config.update("jax_disable_most_optimizations", True)  # Its time is all compiles.
    options.output.mkdir(parents=True, exist_ok=True)
    return options
