"""Adds the fixtures of the named kinds, or of all, with their predictions.

    PYTHONPATH=tests python tests/storage/write_fixtures.py [KIND ...]

A fixture stands for the files that users have, so one that exists is never written again. Each
goes into the folder of the format's version that it needs.
"""

import json
import sys

import jax
import numpy as np
from safetensors import safe_open
from storage.kinds import FIXTURES, KINDS

import numpyro_bnn as bnn


def write(kind, path):
    """Fits a kind, and writes its file with the predictions beside it."""
    with jax.enable_x64(kind.is_wide):
        posterior = kind.make(kind.model)
        # From the fit itself, and by so many draws that no generator is part of the answer.
        found = kind.predict(posterior, 48_000)
        bnn.save(posterior, path, **kind.saving)
    short = np.vectorize(lambda x: float(f"{x:.7g}"))
    expected = {key: short(values).tolist() for key, values in found.items()}
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
    return posterior


if __name__ == "__main__":
    for name in sys.argv[1:] or KINDS:
        if not any(FIXTURES.glob(f"*/{name}.safetensors")):
            path = FIXTURES / f"{name}.safetensors"
            print(f"{name}: {write(KINDS[name], path)}, {path.stat().st_size:,} bytes", flush=True)
            with safe_open(path, "np") as file:
                (folder := FIXTURES / file.metadata()["version"]).mkdir(exist_ok=True)
            for written in (path, path.with_suffix(".json")):
                written.rename(folder / written.name)
