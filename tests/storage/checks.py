"""Comparing posteriors, and reading and writing a file from its documentation alone."""

import dataclasses
import hashlib
import json

import jax
import numpy as np
import safetensors.numpy
from safetensors import safe_open
from storage.kinds import FIXTURES, KINDS

from numpyro_bnn import Draws, Posterior


def fixture(name):
    return next(FIXTURES.glob(f"*/{name}.safetensors"))


def opened(name):
    return KINDS[name].load(fixture(name))


def assert_same(found, expected):
    """Holds every field of a posterior, to the last bit."""
    if isinstance(expected, Posterior):
        for field in dataclasses.fields(Posterior):
            assert_same(getattr(found, field.name), getattr(expected, field.name))
        return
    if isinstance(expected, Draws):
        found, expected = found.values, expected.values
    (leaves, tree), (others, other_tree) = (
        jax.tree.flatten(x, is_leaf=lambda x: isinstance(x, Posterior)) for x in (found, expected)
    )
    assert tree == other_tree
    for leaf, other in zip(leaves, others, strict=True):
        if isinstance(other, Posterior):
            assert_same(leaf, other)
        else:
            np.testing.assert_array_equal(np.asarray(leaf), np.asarray(other), strict=True)


def read(path):
    """The document and the tensors."""
    with safe_open(path, "np") as file:
        document = json.loads(file.metadata()["document"])
    return document, safetensors.numpy.load_file(path)


def write(path, document, tensors, **changes):
    """A file whose header has the right checksum, whatever it says."""
    text = document if isinstance(document, str) else json.dumps(document)
    metadata = {"format": "numpyro_bnn.posterior", "version": "1", "document": text}
    metadata["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    safetensors.numpy.save_file(tensors, path, metadata | changes)
    return path


def nodes(node):
    """Each container of a document, with each of its keys."""
    for key in range(len(node)) if isinstance(node, list) else node:
        yield node, key
        if isinstance(node[key], list | dict):
            yield from nodes(node[key])
