"""Every public docstring explains its arguments and its result, and its examples run."""

import doctest
import importlib
import inspect
import re

import pytest

import numpyro_bnn as bnn

WITH_EXAMPLE = """fit update merge save load diagnose to_arviz prior_check learn_temperature
    Posterior.predict"""
TARGET = """from_model init draw_batch energy log_density constrain unconstrain with_params"""


def public(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}{name}.")
        elif not prefix or value is not getattr(bnn, name, None):
            yield prefix + name, value


PUBLIC = dict(public(bnn)) | dict(public(importlib.import_module("numpyro_bnn.extend"), "extend."))
PUBLIC |= dict(public(importlib.import_module("numpyro_bnn.sklearn"), "sklearn."))
for cls in (bnn.Posterior, bnn.Prediction, bnn.Predictor, bnn.Gaussian, bnn.Draws, bnn.Target):
    for name in TARGET.split() if cls is bnn.Target else dir(cls):
        member = getattr(cls, name, None)
        if not name.startswith("_") and (inspect.isfunction(member) or inspect.ismethod(member)):
            PUBLIC[f"{cls.__name__}.{name}"] = member
EXAMPLES = {
    path: doctest.DocTestParser().get_doctest(value.__doc__, {}, path, None, None)
    for path, value in PUBLIC.items()
    if ">>>" in (value.__doc__ or "")
}


def gaps(path, value):
    text = inspect.getdoc(value) or ""
    signature = inspect.signature(value)
    if path != "Target":  # It is made by `from_model`.
        for name in signature.parameters.keys() - {"self", "args", "kwargs"}:
            if name[0] != "_" and not re.search(rf"^ +\**{name}: \S", text, flags=re.M):
                yield f"{path} does not explain `{name}`"
    gives = not inspect.isclass(value) and signature.return_annotation not in (None, "None")
    if gives and not re.search(r"^(Returns|Yields):$", text, flags=re.M):
        yield f"{path} does not say what it returns"
    is_factory = path.startswith(("methods.", "models.")) and not inspect.isclass(value)
    if (is_factory or path in WITH_EXAMPLE.split()) and path not in EXAMPLES:
        yield f"{path} has no example"


@pytest.mark.parametrize("module", sorted({path.rpartition(".")[0] for path in PUBLIC}))
def test_docstrings_are_complete(module):
    own = {path: x for path, x in PUBLIC.items() if path.rpartition(".")[0] == module}
    assert not (found := [gap for pair in own.items() for gap in gaps(*pair)]), "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES)
def test_example_prints_what_it_says(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(EXAMPLES[path], out=report.append).failed, "".join(report)
