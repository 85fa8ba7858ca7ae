"""K-fold, leave-group-out and leave-future-out scores, against those of a joint Gaussian."""

import contextlib

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy.special import log_softmax, logsumexp
from scipy.stats import norm

import numpyro_bnn as bnn
from numpyro_bnn import methods
from numpyro_bnn.diagnostics import kfold, leave_future_out

RNG = np.random.default_rng(0)
X, GROUP = np.linspace(-1, 1, 12), np.arange(12) % 4
Y = X + RNG.normal(size=4)[GROUP] + 0.5 * RNG.normal(size=12)
QUIET = {"method": methods.laplace(), "progress_bar": False}


def pointwise(result):
    return np.asarray(result["loo_i" if az.__version__.startswith("0.") else "elpd_i"])


def exact(covariance, row, kept):
    gain = np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[kept, row])
    sd = np.sqrt(covariance[row, row] - gain @ covariance[kept, row])
    return norm.logpdf(Y[row], gain @ Y[kept], sd)


def line(x, y=None):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * x, 1).to_event(), obs=y)


def grouped(x, y=None):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("groups", 4):
        effect = numpyro.sample("effect", dist.Normal())
    with numpyro.plate("data", 12):
        numpyro.sample("y", dist.Normal(slope * x + effect[GROUP], 1), obs=y)


def process(x, y=None):
    slope = numpyro.sample("slope", dist.Normal())
    bnn.gp.marginal("y", bnn.gp.kernels.RBF(lengthscale=0.5), x, 1.0, y, mean=slope * x)


def level(x, y=None):
    def step(last, value):
        state = numpyro.sample("level", dist.Normal(last, 0.5))
        numpyro.sample("y", dist.Normal(state, 1), obs=value)
        return state, None

    scan(step, 0.0, y)


COVARIANCES = {
    line: np.outer(X, X),
    grouped: np.outer(X, X) + (GROUP[:, None] == GROUP),
    process: np.outer(X, X) + np.exp(-2 * (X[:, None] - X) ** 2),
    level: np.minimum.outer(*[np.arange(1, 13)] * 2) / 4,
}
SLOW = {"marks": pytest.mark.slow}


@pytest.mark.parametrize(
    "model", [grouped, pytest.param(line, **SLOW), pytest.param(process, **SLOW)]
)
def test_each_group_is_scored_without_its_rows(model, key):
    result = kfold(model, key, X, Y, num_folds=4, groups=np.array(list("abcd"))[GROUP], **QUIET)
    covariance = COVARIANCES[model] + np.eye(12)
    expected = [exact(covariance, i, GROUP[i] != GROUP) for i in range(12)]
    np.testing.assert_allclose(pointwise(result), expected, atol=0.1)


@pytest.mark.parametrize("model", [level, pytest.param(process, **SLOW)])
def test_each_step_is_scored_given_those_before_it(model, key):
    result = leave_future_out(model, key, X, Y, start=-6, num_folds=2, **QUIET)
    expected = [exact(COVARIANCES[model] + np.eye(12), i, np.arange(12) < i) for i in range(6, 12)]
    np.testing.assert_allclose(pointwise(result), expected, atol=0.15)


@pytest.mark.arviz
@pytest.mark.parametrize("score", [kfold, leave_future_out])
@pytest.mark.slow
def test_arviz_compares_the_scores(score, key):
    results = {
        name: score(line, key, x, 4 * X, **QUIET) for name, x in {"no": 0 * X, "yes": X}.items()
    }
    assert list(az.compare(results).index) == ["yes", "no"]
    assert "elpd" in str(results["yes"])


@pytest.mark.slow
def test_a_chain_of_classes_never_sees_its_future(key):
    moves, means = np.array([[0.9, 0.1], [0.3, 0.7]], "f4"), np.array([-1.0, 1.0], "f4")

    def model(y):
        noise = numpyro.sample("noise", dist.LogNormal(0, 1e-3))

        def step(last, value):
            probs = jnp.asarray(moves)[last]
            z = numpyro.sample("z", dist.Categorical(probs), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(2.0 * z - 1, noise), obs=value)
            return z, None

        scan(step, 0, y)

    belief, expected = np.array([1.0, 0.0]), []
    for value in Y:
        joint = belief @ moves * norm.pdf(value, means)
        belief, expected = joint / joint.sum(), [*expected, np.log(joint.sum())]
    result = leave_future_out(model, key, Y, num_folds=2, **QUIET)
    np.testing.assert_allclose(pointwise(result), expected[6:], atol=0.01)


@pytest.mark.slow
def test_a_ready_made_network_on_minibatches_scores_as_on_new_rows(key):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(600, 2))
    y = np.where(x[:, 0] + rng.logistic(size=600) / 2 > 0, "yes", "no")
    options = {"method": methods.ivon("kron", num_steps=600), "batch_size": 100}
    model = bnn.models.classification(x, y, hidden=[8])
    result = kfold(model, key, x, y, num_folds=2, progress_bar=False, **options)
    truth = -np.logaddexp(0, np.where(y == "yes", -2, 2) * x[:, 0])
    assert pointwise(result).mean() == pytest.approx(truth.mean(), abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_the_entries_of_a_row_are_scored_together(is_shared, key):
    def model(y):
        noise = numpyro.sample("noise", dist.LogNormal(0, 1e-3))
        rows = numpyro.plate("data", len(y), dim=-2)
        with contextlib.nullcontext() if is_shared else rows:
            z = numpyro.sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        with rows, numpyro.plate("raters", 3):
            numpyro.sample("y", dist.Normal(z - 0.5, noise), obs=y)

    each = norm.logpdf(Y.reshape(4, 3, 1), [-0.5, 0.5]).sum(1)
    before = log_softmax((each.sum(0) - each) * is_shared, axis=1)
    result = kfold(model, key, Y.reshape(4, 3), num_folds=4, **QUIET)
    np.testing.assert_allclose(pointwise(result), logsumexp(before + each, axis=1), atol=0.01)


@pytest.mark.slow
def test_a_point_estimate_of_a_group_that_is_left_out_warns(key):
    options = {"method": methods.map_estimate(), "progress_bar": False}
    with pytest.warns(UserWarning, match="site 'effect'.*far too low"):
        kfold(grouped, key, X, Y, num_folds=2, groups=GROUP, **options)


@pytest.mark.slow
def test_too_long_a_block_warns_and_more_folds_help(key):
    y = 8 * np.sin(np.arange(12.0))
    with pytest.warns(UserWarning, match="Raise `num_folds`; at 6"):
        leave_future_out(level, key, X, y, num_folds=1, **QUIET)
    leave_future_out(level, key, X, y, num_folds=6, **QUIET)


def test_bad_arguments(key):
    with pytest.raises(ValueError, match="a label for each of the 12 rows"):
        kfold(line, key, X, Y, groups=GROUP[1:])
    with pytest.raises(ValueError, match="only 4 groups"):
        kfold(line, key, X, Y, groups=GROUP)
    with pytest.raises(ValueError, match="`start` must lie within"):
        leave_future_out(line, key, X, Y, start=12)
