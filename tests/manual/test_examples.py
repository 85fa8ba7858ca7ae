"""Every example runs offline in its quick mode."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("[!_]*.py"))
PRINTS_NOTHING = {"network_kernel_draws"}
PICTURES = {"quickstart": {"prior", "fits"}}


@pytest.fixture
def run(as_a_user, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        script = str(ROOT / "examples" / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(script, run_name="__main__")

    return run


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_prints_and_draws_its_results(example, run, capsys):
    if "from flax" in example.read_text(encoding="utf-8"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax may lag behind JAX.
    run(example.stem, "--quick")

    printed = capsys.readouterr().out
    assert re.search(r"\d\.\d", printed) or example.stem in PRINTS_NOTHING
    assert not re.search(r"\b(nan|inf)\b", printed), printed
    pictures = list(Path("output").glob("*.png"))
    assert {path.stem for path in pictures} == PICTURES.get(example.stem, {example.stem})
    assert all(plt.imread(path)[..., :3].std() > 0.03 for path in pictures)


def test_a_folder_without_the_data_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("volatility", "--data", ".")
    assert "has no dem2gbp.csv" in capsys.readouterr().err


def test_the_gallery_has_every_example_and_every_picture_is_shown():
    gallery = (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\.\./examples/(\w+\.py)", gallery)) == {path.name for path in EXAMPLES}
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    shown = set(re.findall(r"\]\(images/(.+?)\)", pages))
    assert shown == {path.name for path in (ROOT / "docs" / "images").iterdir()}
