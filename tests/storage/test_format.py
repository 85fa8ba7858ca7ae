"""The format keeps up with the classes that it stores, and its documentation with the format."""

import dataclasses
import hashlib
import re
from pathlib import Path

import pytest
from storage.checks import fixture, nodes, read
from storage.kinds import FIXTURES

import numpyro_bnn as bnn
from numpyro_bnn import linalg
from numpyro_bnn._src.distributions import factors
from numpyro_bnn._src.model.base import EarlierPosterior, Start
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.derived.rescaled import Rescaled
from numpyro_bnn._src.model.rows import Batching
from numpyro_bnn._src.models import description, process
from numpyro_bnn._src.models.tables import columns, embedding, encoding, labels, scalers, table
from numpyro_bnn._src.posterior.record import Record
from numpyro_bnn._src.storage import distributions
from numpyro_bnn._src.types import Kind
from numpyro_bnn.nn import priors

FORMAT = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text("utf-8")
MODELS = {tag: cls for tag, (cls, _) in description._MODELS.items()}
NETWORK = "inputs x_scaler hidden activation prior embedding"

# Before the bar are the fields that a file holds. Those after it are rebuilt from the model, or
# matter only while a fit runs.
FIELDS = {
    bnn.Posterior: """target distribution method kind history sample_stats log_evidence details
        members""",
    bnn.Target: """call temperature tempers_prior params start likelihood batching columns
        earlier frozen training | structure""",
    Start: "dispersion shifts values gains | given shuffled",
    Call: "arrays fixed frozen enumerates | names treedef raw fingerprint given padded",
    EarlierPosterior: "gaussian forgetting",
    Batching: "groups arrays plates sites local",
    Rescaled: "model alpha sites",
    linalg.Draws: "values",
    linalg.Gaussian: "mean structure",
    linalg.Mixture: "components weights",
    linalg.Factorized: "factors | layout",
    linalg.Diagonal: "precision",
    linalg.Dense: "precision_tril",
    linalg.LowRank: "scale axes stretch",
    linalg.Kronecker: """input_axes output_axes input_scale output_scale precision has_bias
        outputs_first""",
    linalg.Blocks: "parts sites | layout",
    factors.Normal: "loc precision",
    factors.MultivariateNormal: "loc precision_tril block",
    factors.Gamma: "concentration rate sign",
    factors.Dirichlet: "concentration is_beta",
    factors.Categorical: "logits is_bernoulli",
    factors.Dropped: "loc keep",
    factors.Point: "factor",
    MODELS["regression"]: f"{NETWORK} targets y_scaler noise family floor | learns_prior",
    MODELS["survival"]: f"{NETWORK} targets y_scaler | learns_prior",
    MODELS["ordinal"]: f"{NETWORK} labels | learns_prior",
    MODELS["classification"]: f"{NETWORK} labels | learns_prior",
    MODELS["gp_regression"]: "inputs x_scaler targets y_scaler noise f h noise_start",
    MODELS["gp_classification"]: "inputs x_scaler labels f",
    MODELS["volatility"]: "inputs x_scaler targets y_scaler f warp num_terms",
    MODELS["garch"]: "inputs x_scaler targets y_scaler order times returns",
    columns.Ignored: "",
    table.Table: "row_shape columns has_gaps | argument",
    encoding.Encoding: "row_shape columns has_gaps kinds | argument",
    columns.Number: "has_gaps unit is_duration",
    columns.Date: "has_gaps has_zone cycles",
    columns.Category: "levels rare folds_case",
    embedding.Embedding: "counts knots ranks means",
    labels.Labels: "values dtype",
    scalers.InputScaler: "offset mean inverse_std",
    scalers.TargetScaler: "mean std",
    process.Process: "kernel layers is_point start inducing spread | name",
    priors.Gaussian: "scale fan_in | loc",
    priors.Laplace: "scale fan_in | loc",
    priors.StudentT: "scale fan_in df | loc",
    priors.Hierarchical: "scale fan_in spread | loc",
    priors.ARD: "scale fan_in spread | loc",
    priors.Binary: "scale fan_in",
    priors.PointEstimate: "",
    priors.Frozen: "",
}
ADVICE = "Teach `storage` the change, keep old files opening, and update docs/file-format.md."


@pytest.mark.parametrize("cls", FIELDS, ids=lambda cls: cls.__name__)
def test_the_format_knows_every_field_of_what_it_stores(cls):
    found = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
    assert set(found) == set(FIELDS[cls].replace("|", "").split()), ADVICE


def test_the_format_knows_every_class_of_what_it_stores():
    exported = {getattr(m, name) for m in (linalg, factors, priors) for name in m.__all__}
    assert exported - {factors.Factor, factors.Continuous} <= set(FIELDS), ADVICE
    assert set(bnn.models.__all__) == set(MODELS), ADVICE
    assert all(f"`{kind}`" in FORMAT for kind in Kind.__args__), ADVICE


def with_subclasses(cls):
    return {cls}.union(*map(with_subclasses, cls.__subclasses__()))


def test_the_fields_of_the_records_are_the_documented_details():
    """A field's name is its key in a file, so a renamed one is missing from every earlier file."""
    classes = [cls for cls in with_subclasses(Record) if cls.__module__.startswith("numpyro_bnn.")]
    fields = {field.name for cls in classes for field in dataclasses.fields(cls)} - {"other"}
    section = FORMAT.partition("keys of `details`")[2].partition("###")[0]
    keys = "".join(re.findall(r"^\|([^|]*)\|", section, flags=re.M))
    assert fields == set(re.findall(r"`(\w+)`", keys)), ADVICE


def test_every_name_in_a_file_is_documented_and_every_form_has_a_fixture():
    fields, tags = set(), set()
    for path in FIXTURES.glob("*/*.safetensors"):
        document = read(path)[0]
        pairs = [(node, key) for node, key in nodes(document) if isinstance(node, dict)]
        fields |= {key for _, key in pairs} - {"tensor"}
        fields |= {key for key, _ in document["posterior"]["details"]} - {"note"}  # A user's.
        tags |= {node[key] for node, key in pairs if key == "type"}
    assert [name for name in fields | tags if f"`{name}`" not in FORMAT] == []
    assert {*distributions._STRUCTURES, *distributions._FACTORS, *MODELS} <= tags


def test_a_tensors_checksum_is_as_documented():
    document, tensors = read(fixture("von"))
    name = document["posterior"]["distribution"]["covariance"]["precision_tril"]["tensor"]
    expected = hashlib.sha256(b"F32[2,2]" + tensors[name].tobytes()).hexdigest()
    assert {"name": name, "sha256": expected} in document["checksums"]
