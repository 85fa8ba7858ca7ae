"""`learn_temperature` against the closed forms of conjugate regression."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from cases import METHODS, NOISE, assert_gaussian

import numpyro_bnn as bnn

NARROW, WIDE = 0.03, 100.0
RNG = np.random.default_rng(3)
WEIGHTS = RNG.normal(size=4)
# Orthogonal columns, so that a mean-field posterior is exact too.
X = np.linalg.qr(RNG.normal(size=(30, 4)))[0] * 30**0.5
NEW = RNG.normal(size=(300, 4))
# The rows are noisier than the model says, which a warm posterior makes up for.
Y, Y_NEW = (x @ WEIGHTS + 1.5 * NOISE * RNG.normal(size=len(x)) for x in (X, NEW))


def model(x, scale, y=None):
    w = numpyro.sample("w", dist.Normal(0, scale).expand([4]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


def exact(x, y, scale, temperature, temper="likelihood"):
    prior = np.eye(4) / scale**2 / (temperature if temper == "posterior" else 1)
    precision = x.T @ x / (temperature * NOISE**2) + prior
    return np.linalg.solve(precision, x.T @ y / (temperature * NOISE**2)), precision


def score(posterior, x, y):
    mean, precision = posterior
    variance = NOISE**2 + np.einsum("ni,ij,nj->n", x, np.linalg.inv(precision), x)
    return scipy.stats.norm.logpdf(y, x @ mean, variance**0.5).mean()


def learn(key, scale, method="laplace", x=X, y=Y, **options):
    options = {"method": METHODS[method], "progress_bar": False} | options
    return bnn.learn_temperature(model, key, x, scale, y, **options)


@pytest.mark.parametrize("method", ["mclmc", "ivon", "laplace"])
def test_the_curve_and_its_best_under_a_narrow_and_a_wide_prior(method, key, compiles):
    for scale in (NARROW, WIDE):
        compiles.clear()
        sweep = learn(key, scale, method, validation=(NEW, scale, Y_NEW), num_samples=2000)

        def curve(temperatures, scale=scale):
            return np.array([score(exact(X, Y, scale, t), NEW, Y_NEW) for t in temperatures])

        expected = curve(sweep.temperatures)
        np.testing.assert_allclose(sweep.scores, expected, atol=0.02, rtol=0.03)
        grid = np.geomspace(1e-5, 1e3, 400)
        assert curve([sweep.temperature])[0] > curve(grid).max() - 0.005
        assert abs(np.log(sweep.temperature / grid[curve(grid).argmax()])) < np.log(1.5)
        draws = sweep.posterior.sample(key, 2000)["w"]
        assert_gaussian(draws, *exact(X, Y, scale, sweep.temperature), method)
        assert compiles.count("_advance") <= 1
    assert compiles == []


@pytest.mark.parametrize("temper", ["likelihood", "posterior"])
def test_leave_one_out_matches_refits(temper, key):
    temperatures = [1.0, 3.0, 10.0, 30.0, 100.0]
    options = {"temperatures": temperatures, "temper": temper, "num_samples": 4000}
    sweep = learn(key, 3.0, validation="loo", **options)

    def refit(i, t):
        posterior = exact(np.delete(X, i, 0), np.delete(Y, i), 3.0, t, temper)
        return score(posterior, X[i : i + 1], Y[i : i + 1])

    expected = [np.mean([refit(i, t) for i in range(30)]) for t in temperatures]
    np.testing.assert_allclose(sweep.scores, expected, atol=0.02)
    assert sweep.temperature == temperatures[np.argmax(expected)]


def test_leave_one_out_never_chooses_a_score_that_it_cannot_trust(key):
    with pytest.warns(UserWarning, match="not reliable"):
        sweep = learn(key, 3.0, validation="loo", temperatures=[1e-4, 300.0])
    assert sweep.scores[0] > sweep.scores[1]
    assert sweep.temperature == 300
    assert "unreliable" in repr(sweep)

    ax = bnn.plots.temperature_sweep(sweep)
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [sweep.temperatures, sweep.scores])
    np.testing.assert_array_equal(ax.collections[-1].get_offsets(), [[300, sweep.scores[1]]])
    plt.close("all")


def test_a_random_split_holds_rows_out_and_then_fits_them_all(key):
    seen = []

    def spy(target, rng_key, progress_bar):
        seen.append(np.asarray(target.call.data["y"]))
        return METHODS["laplace"].run(target, rng_key, progress_bar)

    with pytest.warns(UserWarning, match="at the end"):
        sweep = bnn.learn_temperature(
            model,
            key,
            X,
            NARROW,
            Y,
            method=bnn.methods.Method("spy", spy),
            temperatures=[0.01, 0.1],
        )
    assert [len(y) for y in seen] == [24, 24, 30]
    kept = np.isin(Y.astype(np.float32), seen[0])
    for temperature, found in zip(sweep.temperatures, sweep.scores, strict=True):
        posterior = exact(X[kept], Y[kept], NARROW, temperature)
        assert found == pytest.approx(score(posterior, X[~kept], Y[~kept]), rel=0.05)
    assert_gaussian(sweep.posterior.sample(key, 4000)["w"], *exact(X, Y, NARROW, 0.01), "laplace")


def fixed_size(x, scale, y):
    w = numpyro.sample("w", dist.Normal(0, scale).expand([4]).to_event(1))
    with numpyro.plate("data", 30, subsample_size=10) as rows:
        numpyro.sample("y", dist.Normal(x[rows] @ w, NOISE), obs=y[rows])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": 1.5}, "`validation` must lie"),
        ({"validation": NEW}, "`validation` must be"),
        ({"validation": 0.001}, "no rows on one side"),
        ({"validation": (NEW, 1.0)}, "Pass its labels"),
        ({"validation": (NEW, 1.0, np.nan * Y_NEW)}, "`y`"),
        ({"temperatures": [1, -1]}, "`temperatures`"),
        ({"temperatures": []}, "`temperatures`"),
    ],
)
def test_bad_options(options, message, key):
    with pytest.raises(ValueError, match=message):
        learn(key, 1.0, **options)


def test_a_model_whose_rows_cannot_be_split(key):
    with pytest.raises(ValueError, match="cannot be split"):
        bnn.learn_temperature(fixed_size, key, X, 1.0, Y, method=METHODS["ivon"])


def test_scores_that_would_see_the_training_rows_are_refused(key):
    def per_row(y):
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal())), obs=y)

    with pytest.raises(ValueError, match="each training row"):
        bnn.learn_temperature(per_row, key, Y, validation=(Y + 1,))
    with pytest.raises(ValueError, match="is scaled"):
        bnn.learn_temperature(numpyro.handlers.scale(model, 10), key, X, 1.0, Y, validation="loo")
