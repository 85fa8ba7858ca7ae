import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_bnn import diagnostics, models

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
Y = _rng.permutation([0] * 6 + [2] * 9 + [3] * 5)  # Class 1 does not occur.
X = _rng.normal(size=(20, 4)) + 2 * np.eye(4)[Y]


def linear(x, y=None, mask=True, likelihood=lambda logits: dist.Categorical(logits=logits)):
    w = numpyro.sample("w", dist.Normal().expand([4, 4]).to_event(2))
    logits = numpyro.deterministic("logits", x @ w)
    with numpyro.plate("data", len(x)), numpyro.handlers.mask(mask=mask):
        numpyro.sample("y", likelihood(logits), obs=y)


def by_class(pairs, y):
    pairs = np.where(np.eye(len(y)), np.nan, pairs)
    classes = np.unique(y)
    return np.array([[np.nanmean(pairs[y == a][:, y == b]) for b in classes] for a in classes])


def cosines(x):
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    return unit @ unit.T


def test_it_is_the_mean_of_pearson_correlations():
    found = diagnostics.class_correlation(linear, KEY, X, Y)
    logits = diagnostics.prior_predict(linear, KEY, X, Y, site="logits", num_samples=100).means
    expected = by_class(np.mean([np.corrcoef(column) for column in logits.T], axis=0), Y)
    assert found.classes.tolist() == [0, 2, 3]
    np.testing.assert_allclose(found.matrix, expected, atol=1e-5)
    assert found.within == pytest.approx(np.trace(expected) / 3, abs=1e-5)
    assert found.between == pytest.approx((expected.sum() - np.trace(expected)) / 6, abs=1e-5)
    assert f"{found.within:.3f} within" in str(found)


@pytest.mark.parametrize(
    ("y", "likelihood"),
    [
        (Y, lambda logits: dist.Categorical(jax.nn.softmax(logits))),
        (Y > 0, lambda logits: dist.Bernoulli(logits=logits[:, 0])),
    ],
)
def test_a_linear_model_gives_the_cosines_of_its_unmasked_rows(y, likelihood):
    kept = np.arange(20) % 4 > 0
    options = {"mask": kept, "likelihood": likelihood}
    found = diagnostics.class_correlation(linear, KEY, X, y, num_samples=4000, model_kwargs=options)
    np.testing.assert_allclose(found.matrix, by_class(cosines(X[kept]), y[kept]), atol=0.03)


def test_string_labels_and_a_class_of_one_row():
    y = np.array(["odd one", *np.array(["ant", "", "bee", "cat"])[Y[1:]]])
    found = diagnostics.class_correlation(models.classification(X, y, hidden=()), KEY, X, y)
    assert found.classes.tolist() == ["ant", "bee", "cat", "odd one"]
    assert np.isnan(found.matrix).sum() == 1
    assert found.within > found.between


def test_labels_are_required():
    with pytest.raises(ValueError, match="Pass the model its labels"):
        diagnostics.class_correlation(linear, KEY, X)
