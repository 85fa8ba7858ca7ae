"""Zalando's Fashion-MNIST, and the network 784-256-10 that the benchmarks fit to it."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data", type=Path, required=True, help="holds the `*-ubyte.gz` files")
    return result


def load(folder, part, center=0.286, spread=0.353):
    """Pixels and labels of the part "train" or "t10k". The defaults standardise the first."""

    def read(name, header):
        with gzip.open(folder / f"{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read()[header:], np.uint8)

    pixels = read("images-idx3", 16).reshape(-1, 784).astype(np.float32)
    pixels -= center * 255
    pixels /= spread * 255
    return pixels, read("labels-idx1", 8).astype(np.int32)


def model(x, y=None):
    logits = bnn.nn.mlp("net", x, [256, 10])
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)
