"""A call that worked in a released version must go on working.

`released_api.json` holds each released signature. It only ever gains entries: after a release,
``python tests/test_released_api.py`` adds the names and arguments that are new.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

import numpyro_bnn

PATH = Path(__file__).with_name("released_api.json")
RELEASED = json.loads(PATH.read_text())
# Only these members of a `Target` are public, and it is made by `from_model`.
TARGET = """from_model init layout draw_batch energy log_density constrain unconstrain params
    with_params temperature temper likelihood"""
# The parts of a learning rule are public as arguments. Their methods are internal.
PARTS = ("vi.estimates.", "vi.families.", "vi.steps.")


def parameters(function):
    """Each parameter as "name kind default". Only a default that is plain data is spelled out."""
    found = []
    for p in inspect.signature(function).parameters.values():
        is_plain = isinstance(p.default, bool | int | float | str | tuple | None)
        default = "" if p.default is p.empty else repr(p.default) if is_plain else "..."
        found.append(f"{p.name} {p.kind.name.lower()} {default}".strip())
    return found


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("numpyro_bnn")]
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    names = {*fields, *(name for base in own for name in vars(base))}
    return sorted(name for name in names if not name.startswith("_"))


def public_api(module=numpyro_bnn, prefix=""):
    """The parameters of each public function, class and method, and None for each attribute."""
    for name in module.__all__:
        path, value = prefix + name, getattr(module, name)
        if inspect.ismodule(value):
            yield from public_api(value, f"{path}.")
            continue
        yield path, None if path == "Target" else parameters(value)
        if inspect.isclass(value) and not path.startswith(PARTS):
            for member in TARGET.split() if path == "Target" else members(value):
                found = getattr(value, member, None)
                is_method = inspect.isfunction(found) or inspect.ismethod(found)
                yield f"{path}.{member}", parameters(found) if is_method else None


# Defaults that have improved. Every call that leaves them out still works.
IMPROVED = {
    "mcmc.SGHMC": {"momentum_decay"},
    "methods.sghmc": {"momentum_decay"},
    "methods.nuts": {"target_accept_prob"},
    "models.classification": {"hidden"},
    "models.regression": {"noise"},
    "optim.ivon": {"beta2"},
}
CURRENT = dict(public_api())


@pytest.mark.parametrize("module", sorted({path.partition(".")[0] for path in RELEASED}))
def test_every_released_call_still_binds(module):
    for path, old in RELEASED.items():
        if path.partition(".")[0] != module:
            continue
        assert path in CURRENT, f"{path} is gone"
        if old is None:
            continue
        old, new = ({x.split()[0]: x.split(" ", 2)[1:] for x in xs} for xs in (old, CURRENT[path]))
        by_position = [name for name, (kind, *_) in old.items() if "positional" in kind]
        assert list(new)[: len(by_position)] == by_position, path
        for name, (kind, *default) in old.items():
            assert name in new, f"{path} has lost `{name}`"
            assert new[name][0] == kind or new[name][0] == "positional_or_keyword", (path, name)
            if default and name not in IMPROVED.get(path, ()):
                assert new[name][1:] == default, (path, name)
        for name in new.keys() - old.keys():
            assert new[name][1:] or new[name][0].startswith("var"), f"{path} now needs `{name}`"


def test_each_public_module_can_be_imported_by_name():
    for path in {path.rpartition(".")[0] for path in RELEASED} - RELEASED.keys() - {""}:
        assert importlib.import_module(f"numpyro_bnn.{path}").__all__


if __name__ == "__main__":
    entries = sorted((RELEASED | CURRENT).items())
    lines = [f"{json.dumps(path)}: {json.dumps(value)}" for path, value in entries]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
