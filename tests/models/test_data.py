"""The ready-made models take data as it comes, or say what is wrong with it."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest

from numpyro_bnn import models
from numpyro_bnn.models import classification

regression = partial(models.regression, hidden=())
RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 9, size=(6, 4)).astype(float), RNG.normal(size=6)
FRAME = pd.DataFrame(X, columns=list("abcd"))
INDICES = np.array([1, 0, 2, 2, 1, 0])
WORDS = np.array(["cat", "dog", "eel"])[INDICES]


def with_value(array, row, value, dtype=None):
    array = np.array(array, dtype=dtype)
    array[row] = value
    return array


def standardised(model, x):
    return np.asarray(model.x_scaler.standardise(model.encode_inputs(x)))


@pytest.mark.parametrize(
    "x",
    [X.tolist(), X.astype("uint8"), X.astype(object), X.reshape(6, 2, 2), FRAME.astype("Int64")],
)
def test_kinds_of_inputs(x):
    model = regression(x, Y)
    np.testing.assert_allclose(standardised(model, x), (X - X.mean(0)) / X.std(0), atol=1e-5)
    np.testing.assert_array_equal(standardised(model, x), standardised(model, X))


@pytest.mark.parametrize("x", [Y > 0, pd.Series(Y > 0), (Y > 0)[:, None]])
def test_one_boolean_feature(x):
    np.testing.assert_array_equal(regression(x, Y).encode_inputs(Y > 0), (Y > 0)[:, None])


@pytest.mark.parametrize("y", [Y.tolist(), Y[:, None], pd.Series(Y), pd.DataFrame({"t": Y})])
def test_one_output_is_a_vector(y):
    for model, targets in (regression(X, y), Y), (regression(X, Y), y):
        np.testing.assert_array_equal(model.encode_targets(targets), Y.astype("float32"))


def test_columns_are_matched_by_name():
    model = regression(FRAME, FRAME[["b", "a"]])
    x, y = model.encode(FRAME[list("dbca")], FRAME[["a", "b"]])
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(y, X[:, [1, 0]])
    assert model.coords == {"feature": list("abcd"), "output": ["b", "a"]}


def test_a_column_that_was_constant_is_ignored():
    model = regression(with_value(X.T, 2, 0.1).T, Y)
    np.testing.assert_array_equal(standardised(model, 1e6 * X)[:, 2], 0)


def test_timestamps_keep_their_precision():
    x = 1.7e9 + X + 0.25
    model = regression(x, Y)
    expected = (X - X.mean(0)) / X.std(0)
    np.testing.assert_allclose(standardised(model, x), expected, atol=1e-4)
    np.testing.assert_allclose(standardised(jax.device_put(model), x), expected, atol=1e-4)
    traced = jax.jit(lambda model: model.x_scaler.standardise(model.encode_inputs(x)))(model)
    np.testing.assert_allclose(traced, expected, atol=1e-4)


def test_float64_is_respected():
    with jax.enable_x64():
        x, y = regression(X, 1e9 + Y).encode(X / 3, 1e9 + Y)
    np.testing.assert_array_equal(x, X / 3)
    np.testing.assert_array_equal(y, 1e9 + Y)


@pytest.mark.parametrize(
    "y",
    [
        WORDS,
        WORDS.tolist(),
        WORDS[:, None],
        pd.Series(WORDS),
        pd.DataFrame({"label": WORDS}),
        pd.Categorical(WORDS, categories=["eel", "fox", "dog", "cat"]),
        pd.Series(INDICES + 1, dtype="category"),
        INDICES - 1,
        10.0 * INDICES,
        INDICES > 0,
    ],
)
def test_kinds_of_labels(y):
    model = classification(X, y)
    labels = np.asarray(y).ravel()
    assert model.classes.tolist() == model.coords["class"] == sorted(set(labels.tolist()))
    assert model.classes[model.encode_targets(y)].tolist() == labels.tolist()
    assert (model.classes.dtype == bool) == (labels.dtype == bool)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, with_value(Y, 3, np.nan), "y has nan in row 3"),
        (FRAME.assign(c=with_value(Y, 2, np.inf)), Y, "x has inf in row 2, column 'c'"),
        (with_value(X, 4, 1e300), Y, "row 4.*finite float32"),
        (X, with_value(Y, 4, -np.inf), "y has -inf in row 4"),
        (X, np.ma.masked_array(Y, INDICES == 2), "y has None in row 2"),
        (FRAME.assign(b=[[1]] * 6), Y, r"Column 'b' of x has \[1\] in row 0"),
        (FRAME.assign(b=1j * Y), Y, "Column 'b' of x .* not a real number"),
        ([[1, 2], [3]], Y[:2], "x must have rows of one length"),
        (X[:0], Y[:0], "x has no rows"),
        (FRAME[:0], Y[:0], "x has no rows"),
        (X[:, :0], Y, "x has no columns"),
        (X, None, "y must be an array"),
        (X, Y[:5], "x has 6 rows but y has 5"),
        (X, X.reshape(6, 2, 2), "y has rows of shape"),
        (X, 1e9 + Y, "y has mean .* cannot resolve"),
        (FRAME[["a", "a"]], Y, r"several columns named \['a'\]"),
    ],
)
def test_bad_training_data_is_refused(x, y, message):
    for build in (regression, models.regression):
        with pytest.raises(ValueError, match=message):
            build(x, y)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (with_value(INDICES, 2, 1.5, float), "y has 1.5 in row 2"),
        (with_value(INDICES, 3, np.nan, float), "y has nan in row 3"),
        (["a", "b", np.nan] * 2, "y has nan in row 2"),
        (pd.Categorical(["a", None, "b"] * 2), "in row 1"),
        (["a", 1] * 3, "y has 1 in row 1"),
        (np.eye(3)[INDICES], "one-hot"),
        (["a"] * 6, "only the class 'a'"),
        (INDICES[:5], "x has 6 rows but y has 5"),
    ],
)
def test_bad_training_labels_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        classification(X, y)


@pytest.fixture(scope="module")
def classifier():
    return classification(FRAME, INDICES)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (FRAME[["a", "b", "d"]], None, r"lacks the columns \['c'\]"),
        (FRAME.assign(e=1), None, r"extra columns \['e'\]"),
        (X[:, :3], None, r"x has shape \(6, 3\).*\(4,\)"),
        (X[0], None, r"x\[None\]"),
        (with_value(X, (1, 3), np.inf), None, "row 1, column 'd'"),
        (X, with_value(INDICES, 4, -1), "label -1 in row 4"),
        (X, with_value(INDICES, 5, 3), "label 3 in row 5"),
        (X, WORDS, "label 'dog' in row 0"),
        (X, INDICES[:1], "x has 6 rows but y has 1"),
    ],
)
def test_bad_later_data_is_refused(classifier, x, y, message):
    with pytest.raises(ValueError, match=message):
        classifier(x, y)
