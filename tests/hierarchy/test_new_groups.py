"""`extend` and `resample`, against the closed forms of Gaussian hierarchies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import fit
from numpyro.infer.reparam import LocScaleReparam

import numpyro_bnn as bnn

RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(5), 4)
Y = 1 + RNG.normal(size=5)[GROUP] + 0.5 * RNG.normal(size=20)
NEW = np.array([1, 5, 5, 6])


def centred(group, count, y=None):
    center = numpyro.sample("center", dist.Normal(0, 2))
    with numpyro.plate("groups", count):
        effect = numpyro.sample("effect", dist.Normal(center, 1))
    with numpyro.plate("data", len(group)):
        numpyro.sample("y", dist.Normal(effect[group], 0.5), obs=y)


def conditional(covariance, y):
    """The mean and covariance of the last entries of a Gaussian, given its first."""
    n = len(y)
    gain = np.linalg.solve(covariance[:n, :n], covariance[:n, n:]).T
    return gain @ y, covariance[n:, n:] - gain @ covariance[:n, n:]


def exact(new):
    group = np.append(GROUP, new)
    return conditional(4 + (group[:, None] == group) + 0.25 * np.eye(len(group)), Y)


def assert_matches(prediction, mean, covariance, key):
    sd = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((prediction.mean - mean) / sd, 0, atol=0.1)
    np.testing.assert_allclose(prediction.std / sd, 1, atol=0.1)
    found = np.corrcoef(prediction.sample(key, 4000).T)
    np.testing.assert_allclose(found, covariance / np.outer(sd, sd), atol=0.1)


@functools.cache
def fitted(method="laplace"):
    return fit(centred, GROUP, 5, Y, method=method)


@pytest.mark.parametrize(
    "method", ["laplace", "von", "nuts", pytest.param("multi_laplace", marks=pytest.mark.slow)]
)
def test_new_groups_of_a_conjugate_hierarchy(method, key):
    assert_matches(fitted(method).predict(key, NEW, 7, extend="groups"), *exact(NEW), key)


def test_resampled_groups_forget_their_rows(key):
    prediction = fitted().predict(key, np.array([0, 0, 1]), 2, resample="effect")
    assert_matches(prediction, *exact(np.array([5, 5, 6])), key)


def test_a_point_estimate_still_draws_its_new_groups(key):
    prediction = fitted("map").predict(key, NEW, 7, extend="effect")
    np.testing.assert_allclose(prediction.std, np.sqrt([0.25, 1.25, 1.25, 1.25]), rtol=0.1)


@pytest.mark.parametrize("count", [lambda group: 5, lambda group: len(np.unique(group))])
@pytest.mark.slow
def test_a_plate_that_is_too_small_for_its_indices_grows(count, key):
    def model(group, y=None):
        centred(group, count(group), y)

    model = numpyro.handlers.reparam(model, {"effect": LocScaleReparam(0)})
    posterior = fit(model, GROUP, Y, method="laplace")
    with pytest.raises(ValueError, match=r"extend|resample"):
        posterior.predict(key, NEW)
    assert_matches(posterior.predict(key, NEW, extend="effect"), *exact(NEW), key)


@pytest.mark.slow
def test_nested_and_correlated_effects(key):
    rng = np.random.default_rng(1)
    covariance = np.array([[1.0, 0.6], [0.6, 0.5]])

    def model(school, x, district, y=None):
        with numpyro.plate("districts", int(district.max()) + 1):
            level = numpyro.sample("level", dist.Normal(0, 1).expand([2]).to_event())
        with numpyro.plate("schools", len(district)):
            own = numpyro.sample("own", dist.MultivariateNormal(level[district], covariance))
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Normal(own[school, 0] + own[school, 1] * x, 0.5), obs=y)

    district, school = np.array([0, 0, 0, 1, 1, 1, 2]), np.append(GROUP, NEW)
    design = np.stack([np.ones(24), x := rng.normal(size=24)], 1)
    of_rows = district[school]
    whole = (of_rows[:, None] == of_rows) * (design @ design.T) + 0.25 * np.eye(24)
    whole += (school[:, None] == school) * (design @ covariance @ design.T)
    posterior = fit(model, GROUP, x[:20], district[:5], Y, method="laplace")
    prediction = posterior.predict(key, NEW, x[20:], district, extend=["districts", "schools"])
    assert_matches(prediction, *conditional(whole, Y), key)


def walk(count):
    return np.minimum.outer(*[np.arange(1.0, count + 1)] * 2)


PRIORS = {
    "walk": lambda n: dist.GaussianRandomWalk(1.0, n),
    "normal": lambda n: dist.MultivariateNormal(jnp.zeros(n), walk(n)),
    "state space": lambda n: dist.GaussianStateSpace(n, jnp.eye(1), jnp.eye(1)),
}


@pytest.mark.parametrize("prior", PRIORS)
def test_new_entries_are_given_the_fitted_ones_where_the_prior_couples_them(prior, key):
    def model(group, count, y=None):
        effect = numpyro.sample("effect", PRIORS[prior](count)).ravel()
        with numpyro.plate("data", len(group)):
            numpyro.sample("y", dist.Normal(effect[group], 0.5), obs=y)

    group = np.append(GROUP, NEW)
    expected = conditional(walk(7)[group][:, group] + 0.25 * np.eye(24), Y)
    posterior = fit(model, GROUP, 5, Y, method="laplace")
    assert_matches(posterior.predict(key, NEW, 7, extend="effect"), *expected, key)


def test_a_latent_value_for_each_row(key):
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 2))
        with numpyro.plate("data", len(x)):
            own = numpyro.sample("own", dist.Normal(slope * x, 1))
            numpyro.sample("y", dist.Normal(own, 0.5), obs=y)

    x = np.linspace(-1, 2, 40)
    expected = conditional(4 * np.outer(x, x) + 1.25 * np.eye(40), Y)
    posterior = fit(model, x[:20], Y, method="laplace")
    for options in {}, {"extend": "own"}:
        with pytest.raises(ValueError, match=r"each training row.*`resample='own'`"):
            posterior.predict(key, x[20:], **options)
    prediction = posterior.predict(key, x[20:], resample="own", num_samples=4000)
    assert_matches(prediction, *expected, key)
    longer = posterior.predict(key, x, extend="data")
    assert longer.std[:20].max() < 0.75 < 1.0 < longer.std[20:].min()


def test_the_refusals_name_what_to_pass(key):
    for args, options, message in [
        ((NEW, 7), {}, "`extend='effect'`.*`resample='effect'`"),
        ((NEW, 5), {}, "index 5.*`extend`"),
        ((np.array([1, -99]), 5), {"extend": "groups"}, "index -99"),
        ((NEW[:1], 3), {"extend": "groups"}, "count those of the fit"),
        ((NEW, 7), {"extend": "group"}, r"neither a latent site nor a plate.*\['groups'\]"),
        ((NEW, 7), {"extend": "groups", "resample": "effect"}, "both"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted().predict(key, *args, **options)


def test_a_prior_that_cannot_be_extended_is_refused(key):
    def model(group, count, y=None):
        effect = numpyro.sample("effect", dist.ZeroSumNormal(1.0, (count,)))
        numpyro.sample("y", dist.Normal(effect[group], 0.5), obs=y)

    with pytest.raises(ValueError, match="'effect' cannot be extended: ZeroSumNormal"):
        fit(model, GROUP, 5, Y, method="map").predict(key, NEW, 7, extend="effect")


@pytest.mark.slow
def test_a_gp_is_conditioned_on_the_fitted_effects_when_those_are_resampled(key):
    rng = np.random.default_rng(1)

    def model(x, group, y=None):
        with numpyro.plate("groups", 5):
            effect = numpyro.sample("effect", dist.Normal(0, 3))
        bnn.gp.marginal("y", bnn.gp.kernels.RBF(lengthscale=1.0), x, 0.5, y, mean=effect[group])

    x, group = np.append(rng.normal(size=20), [0.0, 0.5]), np.append(GROUP, [5, 5])
    whole = np.exp(-((x[:, None] - x) ** 2) / 2) + 9 * (group[:, None] == group) + np.eye(22) / 4
    posterior = fit(model, x[:20], GROUP, Y, method="laplace")
    prediction = posterior.predict(key, x[20:], np.zeros(2, int), resample="groups")
    assert_matches(prediction, *conditional(whole, Y), jax.random.key(1))
