"""Sensitivities against real refits, and expected information against closed forms."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.optimize
from cases import CASES, NOISE, fit, linear, linear_posterior, regression_data
from scipy.special import expit, log_softmax, softmax
from scipy.stats import norm, spearmanr

import numpyro_bnn as bnn
from numpyro_bnn.diagnostics import expected_information, sensitivity

pytestmark = pytest.mark.usefixtures("unoptimized")

X, Y = regression_data(8)


def refitted_means(temperature):
    others = ((np.delete(X, i, 0), np.delete(Y, i)) for i in range(8))
    return np.array(
        [x @ linear_posterior(*rest, temperature)[0] for x, rest in zip(X, others, strict=True)]
    )


@pytest.mark.parametrize("temperature", [1, 3])
def test_linear_regression_is_exact(temperature, key):
    posterior = fit(linear, X, Y, method="laplace", temperature=temperature)
    (mean, precision), left_out = linear_posterior(X, Y, temperature), refitted_means(temperature)
    result = sensitivity(posterior, key)
    np.testing.assert_allclose(result.scores, np.abs(left_out - X @ mean), atol=1e-3)
    np.testing.assert_allclose(result.loo_loss, -norm.logpdf(Y, left_out, NOISE), 2e-3)
    np.testing.assert_allclose(result.loss, -norm.logpdf(Y, X @ mean, NOISE), 2e-3)
    spread = np.einsum("ni,ij,nj->n", X, np.linalg.inv(precision), X)
    np.testing.assert_allclose(result.leverage, spread / NOISE**2 / temperature, 1e-3)

    gains = expected_information(posterior, key, X)
    np.testing.assert_allclose(gains.scores, np.log1p(spread / NOISE**2) / 2, 1e-3)
    assert gains.ranking[0] == spread.argmax()


def test_draws_give_the_same(key):
    result = sensitivity(fit(linear, X, Y, method="mclmc", temperature=3), key, num_samples=2000)
    expected = np.abs(refitted_means(3) - X @ linear_posterior(X, Y, 3)[0])
    np.testing.assert_allclose(result.scores, expected, 0.35, 0.02)


def logistic(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def three_classes(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([x.shape[1], 3]).to_event(2))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=x @ w), obs=y)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (logistic, "von"),
        (logistic, "ivon"),
        pytest.param(three_classes, "laplace", marks=pytest.mark.slow),
    ],
)
def test_classification_against_refits(model, method, key):
    rng, width = np.random.default_rng(0), 1 if model is logistic else 3
    x = rng.normal(size=(100, 5))

    def logits(w, x):
        return x @ w.reshape(5, width) if width > 1 else np.stack([0 * x[:, 0], x @ w], 1)

    y = np.argmax(
        logits(rng.normal(size=5 * width), x) + rng.gumbel(size=(100, max(width, 2))), axis=1
    )

    def refit(rows):
        def loss(w):
            return (
                w @ w / 2
                - log_softmax(logits(w, x[rows]), axis=1)[np.arange(rows.sum()), y[rows]].sum()
            )

        return softmax(logits(scipy.optimize.minimize(loss, np.zeros(5 * width)).x, x), axis=1)

    left_out = np.array([refit(np.arange(100) != i)[i] for i in range(100)])
    changes = np.abs(left_out - refit(np.ones(100, bool))).sum(1)
    result = sensitivity(fit(model, x, y, method=method), key)
    assert spearmanr(result.scores, changes).statistic > 0.95
    if method != "ivon":
        assert result.scores.mean() == pytest.approx(changes.mean(), rel=0.1)
        assert result.loo_loss.mean() == pytest.approx(
            -np.log(left_out[np.arange(100), y]).mean(), rel=0.03
        )


def test_information_of_classes_and_the_plots(key):
    x = np.random.default_rng(0).normal(size=(20, 2))
    posterior = fit(logistic, x, x[:, 0] > 0, method="laplace")
    pool = np.array([[8.0, 0.0], [0.0, 0.0], [0.0, 8.0]])
    gains = expected_information(posterior, key, pool, num_samples=4000)
    probs = expit(np.asarray(posterior.sample(key, 20_000)["w"], float) @ pool.T)
    entropy = scipy.stats.bernoulli.entropy
    np.testing.assert_allclose(
        gains.scores, entropy(probs.mean(0)) - entropy(probs).mean(0), atol=0.02
    )

    ax = bnn.plots.expected_information(gains, pool, num_labels=1)
    assert [(text.get_text(), text.xy) for text in ax.texts] == [("2", (0, 8))]
    result = sensitivity(posterior, key)
    ax = bnn.plots.sensitivity(result)
    top = result.ranking[0]
    np.testing.assert_allclose(
        ax.collections[0].get_offsets()[-1], [result.leverage[top], result.loss[top]]
    )
    with pytest.raises(ValueError, match="one or two inputs"):
        bnn.plots.sensitivity(result, np.zeros((20, 3)))
    plt.close("all")


def test_masked_rows_count_for_nothing_and_a_point_is_refused(key):
    case = CASES["mask"]
    result, present = sensitivity(fit(case.model, *case.args, method="laplace"), key), case.args[1]
    assert np.all(result.scores[present] > 0)
    assert not np.any([result.scores[~present], result.loo_loss[~present]])
    assert result.leverage.sum() == pytest.approx(1, abs=0.02)
    with pytest.raises(ValueError, match="point estimate"):
        sensitivity(fit(linear, X, Y, method="map"), key)
