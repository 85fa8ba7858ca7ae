"""The package's layers and its behaviour on import."""

import ast
import functools
import graphlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import numpyro_bnn

# The packages of `_src`, from the bottom. Each may import only those on earlier lines.
LAYERS = [
    {"types", "options"},
    {"layout"},
    {"runtime"},
    {"distributions", "jaxpr"},
    {"model"},
    {"nn", "curvature", "data"},
    {"gp"},
    {"models"},
    {"posterior"},
    {"algorithms"},
    {"fit", "storage"},
    {"diagnostics"},
    {"plots", "sklearn"},
]
ROOT = Path(numpyro_bnn.__file__).parent
MOST_FILES = 15


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in ROOT.rglob("*.py")}
SOURCE = [name for name in FILES if name.startswith("numpyro_bnn._src.")]


@functools.cache
def imports(name):
    """The package's own modules that a module imports, within functions and for typing too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {path if path in FILES else node.module for path in paths}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & FILES.keys()


def test_no_import_cycle():
    graphlib.TopologicalSorter({name: imports(name) for name in FILES}).prepare()


def test_imports_go_downward_and_inference_knows_no_layers():
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    wrong = []
    for name in SOURCE:
        own = name.split(".")[2]
        for other in imports(name):
            part = other.split(".")[2] if other in SOURCE else None
            is_hidden = part in ("nn", "gp") and own not in ("gp", "models", "sklearn")
            if part != own and (part is None or level[part] >= level[own] or is_hidden):
                wrong.append(f"{name} imports {other}")
    assert wrong == []


def test_public_modules_only_export():
    for name in FILES.keys() - SOURCE:
        body = ast.parse(FILES[name].read_text()).body
        assert all(isinstance(x, ast.Expr | ast.ImportFrom | ast.Assign) for x in body), name


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in FILES.values() if path.stem != "__init__")
    assert {folder: n for folder, n in counts.items() if n > MOST_FILES} == {}


def test_importing_changes_no_setting_and_loads_no_heavy_library():
    program = """
import sys, jax, numpyro
before = dict(jax.config.values)
import numpyro_bnn
assert before.items() <= jax.config.values.items()
heavy = {"arviz", "matplotlib", "flax", "equinox", "keras", "pandas", "sklearn"}
assert not heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Fails if a backend has started.
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_importing_after_arviz():
    pytest.importorskip("arviz")
    subprocess.run([sys.executable, "-c", "import arviz, numpyro_bnn"], check=True)
