"""Zalando's Fashion-MNIST, and the network 784-256-10 that the benchmarks fit to it."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn


def parser(description, quick=False):
    """The command line. With ``quick`` it has two flags that stand in for the data."""
    result = argparse.ArgumentParser(description=description)
    source = result.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="holds the `*-ubyte.gz` files")
    if quick:
        source.add_argument("--quick", action="store_true", help="no data, few steps: a smoke test")
        source.add_argument("--made-up", action="store_true", help="random rows of the full size")
    return result


def pixels(folder, few=False, part="train"):
    """The bytes and labels of the part "train" or "t10k". Without a folder they are random."""
    if folder is None:
        rng, rows = np.random.default_rng(0), 1000 if few else 60_000
        return rng.integers(256, size=(rows, 784), dtype=np.uint8), rng.integers(10, size=rows)

    def read(name, header):
        with gzip.open(folder / f"{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read()[header:], np.uint8)

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8).astype(np.int32)


def standardized(x, center=0.286, spread=0.353):
    """Bytes as floats. The defaults give the training images a mean of 0 and a variance of 1."""
    x = x.astype(np.float32)
    x -= center * 255
    x /= spread * 255
    return x


def load(folder, part, *scaling, **options):
    """The `standardized` images of a part, and its labels."""
    x, y = pixels(folder, part=part)
    return standardized(x, *scaling, **options), y


def model(x, y=None, width=256):
    logits = bnn.nn.mlp("net", x, [width, 10])
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)
