"""The command line that the examples share."""

import argparse
from pathlib import Path


def parse(description, data=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the files")
    parser.add_argument("--quick", action="store_true", help="few rows and steps: a smoke test")
    if data:
        parser.add_argument("--data", type=Path, help=f"the folder that holds {data}")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    return options
