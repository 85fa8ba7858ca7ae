"""What the package declares is what it imports."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# A user who passes one of their modules has the library. Each is imported inside a function.
OPTIONAL = {"equinox", "flax", "keras"}
# Only the module of that name imports it.
EXTRAS = {"sklearn"}
# ArviZ 1.x is made of this and two more packages.
PARTS = {"arviz_stats"}
# xarray imports these itself, to write netCDF files.
ENGINES = {"h5netcdf", "h5py"}


def names(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def imported():
    found = set()
    for path in (ROOT / "numpyro_bnn").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found.add(node.module)
    return {name.split(".")[0] for name in found} - sys.stdlib_module_names - {"numpyro_bnn"}


def test_the_dependencies_are_what_is_imported():
    assert imported() - OPTIONAL - EXTRAS - PARTS == names(PROJECT["dependencies"]) - ENGINES
    assert names(PROJECT["optional-dependencies"]["test"]) >= OPTIONAL


def test_each_dependency_has_a_lowest_version_for_ci_to_install():
    assert [x for x in PROJECT["dependencies"] if not re.fullmatch(r"[\w-]+>=[\d.]+", x)] == []
