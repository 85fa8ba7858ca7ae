"""The effects and the importance of columns, on a linear model whose posterior is given."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest

from numpyro_bnn import Draws, Posterior, Target, diagnostics, models, plots

RNG = np.random.default_rng(0)
PRICE = r"$\frac$ or $"  # As mathematics this would not parse.
X = pd.DataFrame(
    {PRICE: RNG.normal(size=100), "noise": RNG.normal(size=100), "band": ["_$a^$", "b"] * 50},
    index=RNG.permutation(100),
)
SLOPES = RNG.normal(2, 0.2, size=40)


@pytest.fixture(scope="module")
def fitted():
    y = 2 * X[PRICE] + (X.band == "b")
    model = models.regression(X, y, hidden=(), noise="constant")
    target, weights = Target.from_model(model, X, y), np.zeros((40, 5, 1))
    weights[:, 0, 0], weights[:, 3, 0] = SLOPES / model.x_scaler.inverse_std[0], 1
    values = {"net.0.w": weights / model.y_scaler.std, "net.0.b": np.zeros((40, 1))}
    values["noise"] = np.full(40, -1.0)
    vectors = np.hstack([values[name].reshape(40, -1) for name in target.layout.names])
    yield Posterior(target, Draws(vectors[None])), y
    plt.close("all")


def test_the_effect_of_a_number_is_each_draws_slope(fitted, key):
    effect = diagnostics.column_effect(fitted[0], key, X, PRICE, num_values=2)
    slopes = np.diff(effect.means)[:, 0] / np.diff(effect.values)
    np.testing.assert_allclose(np.sort(slopes), np.sort(SLOPES), rtol=1e-4)
    ax = plots.column_effect(effect)
    ax.figure.canvas.draw()
    assert ax.get_xlabel() == PRICE
    np.testing.assert_allclose(ax.lines[0].get_ydata(), effect.means.mean(0))


def test_the_effect_of_a_category_is_its_weight(fitted, key):
    effect = diagnostics.column_effect(fitted[0], key, pl.from_pandas(X), "band")
    np.testing.assert_allclose(np.diff(effect.means), 1, rtol=1e-4)
    (ax := plots.column_effect(effect)).figure.canvas.draw()
    assert [x.get_text() for x in ax.get_yticklabels()] == ["_$a^$", "b"]
    with pytest.raises(ValueError, match="`column` must be one of"):
        diagnostics.column_effect(fitted[0], key, X, "size")


def test_a_column_that_the_model_ignores_has_no_importance(fitted, key):
    importance = diagnostics.column_importance(fitted[0], key, X, fitted[1])
    assert importance.columns == [PRICE, "band", "noise"]
    assert importance.increases[1] > 3 * importance.errors[1] > importance.increases[2] == 0
    (ax := plots.column_importance(importance)).figure.canvas.draw()
    assert [bar.get_width() for bar in ax.patches] == importance.increases.tolist()


def test_names_stay_text_in_the_other_plots(fitted, key):
    prediction = fitted[0].predict(key, X[:2])
    ax = plots.survival_curves(prediction, [0.0, 1.0], labels=X.band[:2])
    np.testing.assert_allclose(ax.lines[1].get_ydata(), prediction.survival([0.0, 1.0])[1])
    assert len(ax.get_legend().get_texts()) == 2
    for drawn in (ax, plots.predictive_bands(prediction, X[PRICE][:2])):
        drawn.figure.canvas.draw()
