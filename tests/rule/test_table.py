"""Each optimiser that the learning rule contains, against the classical algorithm."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
import scipy.optimize
from cases import NOISE, PRIOR, codes, fit, linear, regression_data
from scipy.special import expit

import numpyro_bnn as bnn
from numpyro_bnn.vi import Rule, estimates, families, steps

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2)) @ [[1, 0.6], [0, 1]]
Y = (RNG.random(60) < expit(X @ [1.5, -1])).astype(float)
START = np.array([0.3, -0.2])


def logistic(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([2]).to_event(1), infer={"init": START})
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def by_row(w):
    return (expit(X @ w) - Y)[:, None] * X


def gradient(w):
    return by_row(w).sum(0) + w


def hessian(w):
    return X.T * expit(X @ w) * expit(-X @ w) @ X + np.eye(2)


MODE = scipy.optimize.root(gradient, START, jac=hessian).x


def run(family, estimate, step, num_steps, model=logistic, args=(X, Y), **options):
    method = bnn.methods.learning_rule(Rule(family, estimate, step), num_steps=num_steps)
    return fit(model, *args, method=method, **options)


def descend(optimizer, num_steps):
    w, state = START, optimizer.init(START)
    for _ in range(num_steps):
        update, state = optimizer.update(gradient(np.asarray(w)), state)
        w = w + update
    return w


def test_gradient_descent(key):
    posterior = run(
        families.FixedGaussian(2.0), estimates.Gradient(delta=True), steps.Plain(0.005), 7
    )
    np.testing.assert_allclose(posterior.distribution.mean, descend(optax.sgd(0.02), 7), 1e-5)
    assert posterior.kind == "point"


def test_sgd_visits_each_row_once_in_an_epoch():
    def means(y):
        w = numpyro.sample("w", dist.Normal(0, 1e6).expand([4]).to_event(1), infer={"init": 0.0})
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", dist.Normal(w, 1).to_event(1), obs=y)

    # A step on row i is w <- w + 0.4 (e_i - w), so the result spells out the order of the rows.
    parts = families.FixedGaussian(), estimates.Gradient(delta=True), steps.Plain(0.1)
    found = run(*parts, 4, means, (np.eye(4),), batch_size=1).distribution.mean
    np.testing.assert_allclose(np.sort(found), 0.4 * 0.6 ** np.arange(3, -1, -1), 1e-5)


@pytest.mark.parametrize("name", ["rmsprop", "adam"])
def test_rmsprop_and_adam(name):
    step, peer = {
        "rmsprop": (
            steps.Plain(0.05, curvature_rate=0.1),
            optax.rmsprop(0.05, 0.9, initial_scale=1),
        ),
        "adam": (
            steps.Plain(0.05, momentum=0.9, curvature_rate=lambda i: 0.01 / (1 - 0.99 ** (i + 1))),
            optax.adam(0.05, b2=0.99),
        ),
    }[name]
    family = families.DiagonalGaussian(1.0, square_root=True)
    posterior = run(family, estimates.SquaredGradient(), step, 12)
    np.testing.assert_allclose(posterior.distribution.mean, descend(peer, 12), 1e-4)


def test_newtons_method_and_then_laplaces(key):
    parts, w = (families.DenseGaussian(), estimates.Hessian(delta=True), steps.Plain(1.0)), START
    for count in (1, 2):
        w = w - np.linalg.solve(hessian(w), gradient(w))
        early = run(*parts, count)
        np.testing.assert_allclose(early.distribution.mean, w, 1e-4)
    assert "not_at_mode" in codes(run(*parts[:2], steps.Plain(1.0), 1, temperature=0.01), key)
    posterior = run(*parts, 10)
    np.testing.assert_allclose(posterior.distribution.mean, MODE, 1e-4)
    np.testing.assert_allclose(
        posterior.distribution.covariance(), np.linalg.inv(hessian(MODE)), 1e-3
    )


def two_wells(w):
    return 2 * (w**2 - 4) ** 2 / 4 + 0.3 * w


def test_multimodal_optimisation_finds_each_minimum():
    def model():
        w = numpyro.sample("w", dist.Normal(0, 3))
        numpyro.factor("wells", w**2 / 18 - two_wells(w))

    parts = families.GaussianMixture(2), estimates.Hessian(delta=True), steps.Plain(0.3)
    held = run(*parts, 300, model, ()).distribution
    minima = np.array(
        [scipy.optimize.newton(lambda w: 2 * w * (w**2 - 4) + 0.3, x) for x in (-2, 2)]
    )
    curvatures = 6 * minima**2 - 8
    order = np.argsort([c.mean[0] for c in held.components])
    np.testing.assert_allclose([held.components[i].mean[0] for i in order], minima, 1e-4)
    np.testing.assert_allclose(
        [held.components[i].variance()[0] for i in order], 1 / curvatures, 1e-3
    )
    masses = np.exp(-two_wells(minima)) / np.sqrt(curvatures)
    np.testing.assert_allclose(held.weights[order], masses / masses.sum(), 1e-3)


def test_dropout_on_a_linear_model_is_a_ridge(key):
    x, y, keep = *regression_data(), 0.7
    step = steps.Plain(lambda i: 1e-4 * 300 / (300 + i))
    posterior = run(
        families.Dropout(keep, "w"),
        estimates.Gradient(),
        step,
        100_000,
        linear,
        (x * [1, 0.3, 3], y),
    )
    gram = (x * [1, 0.3, 3]).T @ (x * [1, 0.3, 3])
    penalised = keep * gram + (1 - keep) * np.diag(np.diag(gram)) + np.eye(3) * (NOISE / PRIOR) ** 2
    expected = np.linalg.solve(penalised, (x * [1, 0.3, 3]).T @ y)
    draws = np.asarray(posterior.sample(key, 4000)["w"])
    np.testing.assert_allclose((draws != 0).mean(0), keep, atol=0.03)
    np.testing.assert_allclose(draws.sum(0) / (draws != 0).sum(0), expected, atol=0.02)


def test_ogn_step_by_step_and_at_its_end(key):
    w, precision = START, np.full(2, 4.0)
    for _ in range(5):
        precision = 0.7 * precision + 0.3 * (np.sum(by_row(w) ** 2, axis=0) + 1)
        w = w - 0.2 * gradient(w) / precision
    parts = families.DiagonalGaussian(0.5), estimates.GaussNewton(delta=True)
    held = run(*parts, steps.Plain(0.2, curvature_rate=0.3), 5).distribution
    np.testing.assert_allclose([held.mean, 1 / held.variance()], [w, precision], 1e-4)

    held = fit(logistic, X, Y, method=bnn.methods.ogn(), batch_size=10).distribution
    np.testing.assert_allclose(held.mean, MODE, atol=0.02)
    np.testing.assert_allclose(1 / held.variance(), np.sum(by_row(MODE) ** 2, axis=0) + 1, 0.03)


def test_vogn_ends_at_its_fixed_point():
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    grid = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2)
    weights, (mean, precision) = (
        np.outer(weights, weights).ravel() / (2 * np.pi),
        (MODE, np.ones(2)),
    )
    for _ in range(100):
        rows = np.array([by_row(w) for w in mean + grid / precision**0.5])
        precision = weights @ np.sum(rows**2, axis=1) / 0.5 + 1
        mean = mean - 0.5 * (weights @ rows.sum(1) / 0.5 + mean) / precision
    held = fit(
        logistic, X, Y, method=bnn.methods.vogn(), temperature=0.5, batch_size=20
    ).distribution
    np.testing.assert_allclose(held.mean, mean, atol=0.02)
    np.testing.assert_allclose(1 / held.variance(), precision, 0.04)


@pytest.mark.parametrize("factory", [bnn.methods.vogn, bnn.methods.ogn])
def test_squared_gradients_that_miss_the_curvature_are_reported(factory, key):
    x, y = regression_data()
    noisy = y + 3 * NOISE * np.random.default_rng(1).normal(size=60)
    assert "variances_not_learned" in codes(fit(linear, x, noisy, method=factory()), key)


PRIOR_LOGITS = np.array([0.0, 1.0, -0.5, 0.0])
DESIGN = RNG.normal(size=(12, 4))
TARGETS = DESIGN @ [1, -1, 1, -1] + 3 * RNG.normal(size=12)


def binary(x, y=None):
    w = 2 * numpyro.sample("b", dist.Bernoulli(logits=PRIOR_LOGITS).to_event(1)) - 1
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, 4.0), obs=y)


def test_the_straight_through_estimator():
    guide = bnn.vi.AutoRule(
        binary, Rule(families.Binary(), estimates.Relaxation(delta=True), steps.Plain(0.1))
    )
    svi = numpyro.infer.SVI(binary, guide, guide.optimizer(30), guide.loss())
    state = svi.init(jax.random.key(0), DESIGN, TARGETS)
    latent = np.asarray(svi.get_params(state)["b_auto_natural"])
    for _ in range(30):  # Latent weights that decay towards the prior's.
        slope = DESIGN.T @ (DESIGN @ np.sign(latent) - TARGETS) / 16
        latent = latent - 0.1 * slope - 0.1 * (latent - PRIOR_LOGITS / 2)
    result = svi.run(jax.random.key(0), 30, DESIGN, TARGETS, progress_bar=False)
    np.testing.assert_allclose(result.params["b_auto_natural"], latent, atol=1e-5)
    np.testing.assert_array_equal(guide.median(result.params)["b"], latent > 0)


@pytest.mark.parametrize(
    ("method", "atol"),
    [(bnn.methods.bayes_binn(), 0.05), (bnn.methods.mean_field(), 0.02)],
    ids=["bayes_binn", "mean_field"],
)
@pytest.mark.parametrize(("temperature", "batch_size"), [(1, None), (3, 4)])
def test_binary_weights_against_enumeration(method, atol, temperature, batch_size, key):
    bits = (np.arange(16)[:, None] >> np.arange(4)) & 1
    misfit = np.sum(((2 * bits - 1) @ DESIGN.T - TARGETS) ** 2, axis=1) / 32
    log_joint = bits @ PRIOR_LOGITS - misfit / temperature

    def loss(logits):
        log_q = np.log(expit((2 * bits - 1) * logits)).sum(1)
        return np.exp(log_q) @ (log_q - log_joint)

    best = expit(scipy.optimize.minimize(loss, np.zeros(4)).x)
    posterior = fit(
        binary, DESIGN, TARGETS, method=method, temperature=temperature, batch_size=batch_size
    )
    np.testing.assert_allclose(posterior.distribution["b"].probs, best, atol=atol)
    np.testing.assert_allclose(posterior.sample(key, 4000)["b"].mean(0), best, atol=atol + 0.02)
    assert bnn.diagnose(posterior, key).ok


def binary_network(x, y=None):
    logits = bnn.nn.mlp("net", x, [32, 2], prior=bnn.nn.priors.Binary(2.0))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def learn_quadrants(key, **options):
    x = np.random.default_rng(0).normal(size=(5000, 4))
    y = x[:, 0] * x[:, 1] > 0
    method = bnn.methods.bayes_binn(**options)
    posterior = fit(binary_network, x[:3000], y[:3000], method=method, batch_size=100)
    return posterior, bnn.diagnostics.accuracy(posterior.predict(key, x[3000:]), y[3000:])


@pytest.mark.slow
def test_a_binary_network_learns(key):
    posterior, accuracy = learn_quadrants(key, num_steps=3000)
    assert accuracy > 0.9
    assert set(np.unique(posterior.sample(key, 2)["net.0.w"])) == {0, 1}


@pytest.mark.slow
def test_a_binary_network_does_not_sink_to_its_prior_with_one_draw_a_step(key):
    assert learn_quadrants(key, num_samples=1)[1] > 0.8


def indexed(y):
    numpyro.sample(
        "y", dist.Normal(jnp.arange(2.0)[numpyro.sample("b", dist.Bernoulli(0.5))]), obs=y
    )


def summed_loss(x):
    numpyro.factor("loss", -jnp.sum((x - numpyro.sample("w", dist.Normal())) ** 2))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Rule(families.DenseGaussian(), estimates.Probe()), "serves the families"),
        (lambda: Rule(families.DenseGaussian, estimates.Hessian()), "`family` must be an instance"),
        (lambda: Rule(families.FixedGaussian(), estimates.Gradient()), "no usual rate"),
        (
            lambda: Rule(families.DenseGaussian(), estimates.Hessian(), steps.SelfTuned()),
            "Diagonal",
        ),
        (lambda: bnn.methods.von(learning_rate=2.0), "at most 1"),
        (lambda: bnn.methods.von(learning_rate=-1), "`learning_rate`"),
        (lambda: bnn.methods.learning_rule("von"), "`rule`"),
        (lambda: fit(logistic, X, Y, method=bnn.methods.bayes_binn()), "'w' is not Bernoulli"),
        (lambda: fit(indexed, Y, method=bnn.methods.bayes_binn()), "an index"),
        (lambda: fit(summed_loss, Y, method=bnn.methods.vogn()), "no likelihood site"),
        (lambda: fit(summed_loss, Y, method=bnn.methods.vogn(), likelihood="loss"), "each row"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
