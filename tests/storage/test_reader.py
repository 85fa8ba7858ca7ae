"""A damaged or foreign file gives a ValueError or the same posterior, and never anything else."""

import copy
import json
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from storage.checks import assert_same, fixture, nodes, opened, read, write
from storage.kinds import KINDS, linear

import numpyro_bnn as bnn

pytestmark = pytest.mark.usefixtures("unoptimized")
WHOLE = fixture("mixture").read_bytes()
BODY = 8 + int.from_bytes(WHOLE[:8], "little")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.safetensors"


def load_bytes(path, content):
    path.write_bytes(content)
    return bnn.load(path, linear)


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + WHOLE[BODY:]


def test_a_file_that_is_cut_anywhere_is_called_truncated(path):
    for length in {*range(12), *range(12, len(WHOLE), 97), BODY - 1, BODY, len(WHOLE) - 1}:
        with pytest.raises(ValueError, match="truncated"):
            load_bytes(path, WHOLE[:length])


def test_no_bit_of_an_array_changes_unnoticed(path):
    for place in range(BODY, len(WHOLE)):
        content = bytearray(WHOLE)
        content[place] ^= 1 << place % 8
        with pytest.raises(ValueError, match=r"tensor '.*' does not match its checksum"):
            load_bytes(path, content)


def test_random_damage_is_refused_or_harmless(path):
    rng, expected, refused = np.random.default_rng(0), opened("mixture"), 0
    for _ in range(1500):
        content = bytearray(WHOLE)
        start, count = rng.integers(len(WHOLE) if rng.random() < 0.9 else 10), rng.integers(1, 9)
        match rng.integers(5):
            case 0:
                content[start] ^= 1 << rng.integers(8)
            case 1:
                content[start] = rng.choice(list(b'0123456789-.e"{}[],: '))
            case 2:
                content[start : start + count] = rng.bytes(count)
            case 3:
                del content[start : start + count]
            case 4:
                content[start:start] = rng.bytes(count)
        try:
            found = load_bytes(path, content)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert_same(found, expected)
    assert 1400 < refused < 1500


def test_a_header_that_describes_the_same_bytes_otherwise_is_refused(path):
    header = json.loads(WHOLE[8:BODY])
    x, y = "arguments.0.value", "arguments.1.value"
    changes = [
        {x: header[x] | {"shape": [2, 24]}},
        {x: header[x] | {"dtype": "I32"}},
        {x: header[x] | {"dtype": "F8_E4M3", "shape": [24, 8]}},
        {x: header[y], y: header[x]},
    ]
    assert_same(load_bytes(path, with_header(header)), opened("mixture"))
    for change in changes:
        with pytest.raises(ValueError, match="is damaged"):
            load_bytes(path, with_header(header | change))


NONSENSE = [None, True, -1, 0, 10**15, 0.5, float("nan"), "", "os.system", [], [[]], [-1], {}]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("laplace_kronecker", 30),
        *(
            pytest.param(name, 25, marks=pytest.mark.slow)
            for name in ("ensemble", "mean_field_local", "regression", "garch", "arguments")
        ),
    ],
)
def test_nonsense_under_a_right_checksum_raises_nothing_but_value_errors(name, count, path):
    (original, tensors), rng, kind = read(fixture(name)), np.random.default_rng(0), KINDS[name]
    choices, refused = NONSENSE + [{"tensor": name} for name in sorted(tensors)[:3]], 0
    for _ in range(count):
        document = copy.deepcopy(original)
        places = list(nodes(document[rng.choice(["model", "arguments", "sites", "posterior"])]))
        node, key = places[rng.integers(len(places))]
        node[key] = choices[rng.integers(len(choices))]
        if rng.random() < 0.2:
            del node[key]
        write(path, document, tensors)
        try:
            bnn.load(path, kind.model, arguments=kind.arguments, check_density=False)
        except ValueError:
            refused += 1
    assert refused > count / 2


def test_absurd_sizes_are_refused_before_anything_is_allocated_or_compiled(path, compiles):
    header, name = json.loads(WHOLE[8:BODY]), "arguments.0.value"
    start = header[name]["data_offsets"][0]
    huge = {"shape": [2**20, 2**20], "data_offsets": [start, start + 2**42]}
    contents = [
        (2**62).to_bytes(8, "little") + WHOLE[8:],
        with_header(header | {name: header[name] | huge}),
        with_header(header | {name: header[name] | {"shape": [2**62, 2**62]}}),
    ]

    def claiming(name, *keys, value):
        document, tensors = read(fixture(name))
        node = document
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = value
        contents.append(write(path, document, tensors).read_bytes())

    claiming("von", "sites", 0, "unconstrained_shape", value=[10**12])
    claiming("von", "sites", 0, "shape", value=[10**30])
    claiming("von", "arguments", 0, "value", value={"type": "left_out", "shape": [10**20, 2]})
    claiming("regression", "model", "ready_made", "hidden", value=[10**9, 10**9])
    claiming("garch", "model", "ready_made", "order", value=[10**9, 1])
    contents.append(write(path, "[" * 10**5 + "]" * 10**5, {}).read_bytes())
    tracemalloc.start()
    try:
        for content in contents:
            path.write_bytes(content)
            with pytest.raises(ValueError, match=r"is damaged|is not a valid posterior"):
                bnn.load(path, None if b"hidden" in content or b"garch" in content else linear)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert compiles == []


def test_a_newer_format_and_foreign_files_are_named(path):
    document, tensors = read(fixture("von"))
    with pytest.raises(ValueError, match=r"newer format 3.*Upgrade"):
        bnn.load(write(path, "anything", tensors, version="3"), linear)
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(ValueError, match="a safetensors file, but not a posterior"):
        bnn.load(path, linear)
    for content in (pickle.dumps(tensors), b"version https://git-lfs.github.com/spec/v1\n"):
        with pytest.raises(ValueError, match="not a safetensors file"):
            load_bytes(path, content)
    document["posterior"]["distribution"]["covariance"]["type"] = "banded"
    with pytest.raises(ValueError, match=r"unknown type 'banded'.*upgrade"):
        bnn.load(write(path, document, tensors), linear)


def test_an_unknown_field_is_ignored(path):
    document, tensors = read(fixture("mixture"))
    document["later"] = document["posterior"]["distribution"]["later"] = [1]
    assert_same(bnn.load(write(path, document, tensors), linear), opened("mixture"))


@pytest.mark.parametrize("field", ["type", "activation", "noise", "prior"])
def test_a_name_in_a_file_is_never_imported(field, path, monkeypatch):
    monkeypatch.delitem(sys.modules, "this", raising=False)
    document, tensors = read(fixture("regression"))
    document["model"]["ready_made"][field] = {"type": "this.s"} if field == "prior" else "this.s"
    with pytest.raises(ValueError, match="not a valid posterior"):
        bnn.load(write(path, document, tensors))
    assert "this" not in sys.modules
