"""Sphinx's settings. From the top of the repository: ``sphinx-build -W docs build/site``.

The site repeats nothing. Its front page is the README, its menu is the README's table of pages, and
its API reference is written from each module's ``__all__``.
"""

import inspect
import re
from importlib.metadata import version as installed_version
from pathlib import Path

import numpyro_bnn
from numpyro_bnn import extend, sklearn

DOCS = Path(__file__).parent

project = "numpyro_bnn"
release = installed_version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "py:obj"
myst_heading_anchors = 3
smartquotes = False  # They would turn an option's two hyphens into a dash.
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_type_aliases = {"ArrayLike": "ArrayLike"}
napoleon_use_ivar = True
maximum_signature_line_length = 90
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = html_copy_source = False

# The stable members of each class. Those of any other class are internal.
MEMBERS = {
    "Posterior": """predict predictor forecast thin sample params model temperature temper from_mcmc
        from_svi""",
    "Predictor": "__call__ encode num_samples",
    "Prediction": """site shape num_samples mean std epistemic_std means interval epistemic_interval
        cdf quantile survival log_prob sample is_classification probs classes labels entropy
        mutual_information""",
    "Target": """from_model init layout draw_batch energy log_density constrain unconstrain
        with_params""",
    "Gaussian": "size sample log_prob entropy variance covariance",
    "Draws": "size num_samples mean sample",
    "linalg.Factorized": "size mean sample log_prob",
    "linalg.Mixture": "size mean sample log_prob",
    "gp.kernels.Kernel": "__call__ diag on_columns",
    "gp.kernels.SpectralMixture": "from_data",
    "extend.Record": "check faults next_method reordered describes",
    "extend.Findings": "flag",
    "sklearn.BNNRegressor": "fit predict predict_interval predict_distribution",
    "sklearn.BNNClassifier": "fit predict predict_proba predict_distribution",
    "vi.AutoRule": "optimizer loss",
    "diagnostics.Certificate": "vacuous",
    "diagnostics.ClassCorrelation": "within between",
    "diagnostics.Curve": "at loss surface",
    "diagnostics.Information": "ranking",
    "diagnostics.Report": "ok",
    "diagnostics.ScaleSweep": "stats",
    "diagnostics.Sensitivity": "ranking",
    "diagnostics.Spectrum": "contraction",
}


def public_modules(module=numpyro_bnn):
    yield module
    if module is numpyro_bnn:
        yield from (extend, sklearn)
    for name in module.__all__:
        if inspect.ismodule(member := getattr(module, name)):
            yield from public_modules(member)


def reference(module):
    """A module's page. A name that the top level exports too is described there."""
    path = module.__name__
    parts = [f"{path}\n{'=' * len(path)}", f".. automodule:: {path}"]
    for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name.lower())):
        member = getattr(module, name)
        if inspect.ismodule(member):
            continue
        if module is not numpyro_bnn and member is getattr(numpyro_bnn, name, None):
            parts.append(f".. py:data:: {name}\n\n   The same as `numpyro_bnn.{name}`.")
        elif not inspect.isclass(member):
            parts.append(f".. autofunction:: {name}")
        else:
            parts.append(f".. autoclass:: {name}")
            if members := MEMBERS.get(f"{path}.{name}".removeprefix("numpyro_bnn.")):
                parts[-1] += f"\n   :members: {', '.join(members.split())}\n   :undoc-members:"
    return "\n\n".join(parts) + "\n"


def write_reference(app):
    (DOCS / "api").mkdir(exist_ok=True)
    for module in public_modules():
        (DOCS / "api" / f"{module.__name__}.rst").write_text(reference(module), encoding="utf-8")


def toctree(pages, *options):
    return "\n".join(["\n```{toctree}", *options, "", *pages, "```\n"])


def front_page():
    """The README, and a menu. A row of its table that is not a link is a heading."""
    text = (DOCS.parent / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    _, *groups = re.split(r"^\| \*\*(.+)\*\* \|.*$", text, flags=re.M)
    for caption, rows in zip(groups[::2], groups[1::2], strict=True):
        links = re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", rows, flags=re.M)
        pages = [f"{title} <{page}>" for title, page in links]
        text += toctree(pages, ":hidden:", f":caption: {caption}")
    return text


def read_source(app, name, source):
    if name == "index":
        app.env.note_dependency(DOCS.parent / "README.md")
        source[0] = front_page()
    elif name == "api":
        pages = [f"api/{module.__name__}" for module in public_modules()]
        source[0] += "\n## Modules\n" + toctree(pages, ":maxdepth: 1")
    source[0] = source[0].replace("](../README.md", "](index.md")


def resolve_from_top(app, env, node, text):
    """Links a docstring's `methods.ivon` to ``numpyro_bnn.methods.ivon``."""
    if node.get("refdomain") == "py":
        target, page = f"numpyro_bnn.{node['reftarget']}", node.get("refdoc", "index")
        return env.domains["py"].resolve_xref(env, page, app.builder, "obj", target, node, text)


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("source-read", read_source)
    app.connect("missing-reference", resolve_from_top)
