"""NUTS in learned coordinates, against posteriors that are known by quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import codes, fit, linear, linear_posterior, regression_data
from numpyro.contrib.control_flow import scan
from scipy.special import softmax
from scipy.stats import norm

import numpyro_bnn as bnn
from numpyro_bnn import methods
from numpyro_bnn._src.fit.default import choose
from numpyro_bnn._src.model.derived.noncentered import Evidence, Noncentered

EFFECTS, ERRORS = (
    np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    np.array([15, 10, 16, 0.1, 9, 1, 10, 18]),
)


def every_kind():
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    center = numpyro.sample("center", dist.Normal(3, 1))
    parts = [
        numpyro.sample("student", dist.StudentT(4, center, scale).expand([2]).to_event()),
        numpyro.sample("positive", dist.LogNormal(center, scale))[None],
        numpyro.sample("walk", dist.GaussianRandomWalk(scale, 3)),
        numpyro.sample("pair", dist.MultivariateNormal(center, scale * (jnp.eye(2) + 0.5))),
        scale * numpyro.sample("standard", dist.Normal().expand([2]).to_event()),
    ]

    def step(last, _):
        return (numpyro.sample("state", dist.Normal(last, scale)),) * 2

    parts.append(scan(step, center, None, length=3)[1])
    scan(lambda x, _: (numpyro.sample("back", dist.Normal(x, scale)), None), 0.0, None, 2, True)
    numpyro.sample("y", dist.Normal(jnp.concatenate(parts), 10), obs=jnp.ones(13))


def test_the_coordinates_keep_the_density(key):
    rng = np.random.default_rng(1)
    target = bnn.Target.from_model(every_kind, temperature=0.5, temper="posterior")
    form, layout = Noncentered.of(target), target.layout
    assert set(form.evidence) == set(layout.names) - {"scale", "center", "back"}
    factors = {
        n: Evidence(*rng.random((2, *x.shift.shape), "f4")) for n, x in form.evidence.items()
    }
    form, vector = (
        Noncentered(factors, form.standard, form.scales),
        rng.normal(size=layout.size) / 2,
    )

    def centered(vector):
        return layout.ravel(form.centered(target, layout.unravel(vector))[0])

    @jax.jit
    def parts(vector):
        position, log_det = layout.unravel(centered(vector)), jax.jacfwd(centered)(vector)
        expected = target.energy(position) - jnp.linalg.slogdet(log_det)[1]
        back = layout.ravel(form.coordinates(target, position))
        return form.energy(target, layout.unravel(vector)), expected, back

    found, expected, back = parts(vector)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_allclose(back, vector, atol=1e-4)


def schools(is_centered=True):
    scale = numpyro.sample("scale", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        effect = numpyro.sample("effect", dist.Normal(0, scale if is_centered else 1))
        numpyro.sample(
            "y", dist.Normal(effect * (1 if is_centered else scale), ERRORS), obs=EFFECTS
        )


@pytest.mark.parametrize("is_centered", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_groups_of_weak_and_of_strong_data(is_centered, key):
    posterior, logs = fit(schools, is_centered, method=None), np.linspace(-3, 6, 500)
    density = norm.logpdf(EFFECTS, 0, np.hypot(np.exp(logs)[:, None], ERRORS)).sum(1)
    weights = softmax(density + logs - np.log1p(np.exp(2 * logs) / 25))
    mean, sd = weights @ logs, np.sqrt(np.cov(logs, aweights=weights, ddof=0))
    found, stats = posterior.distribution.values[..., 0], posterior.sample_stats
    assert ((found.mean() - mean) / sd, found.std() / sd) == pytest.approx((0, 1), abs=0.1)
    assert not stats["diverging"].any() and stats["num_steps"].mean() < 12
    position = posterior.target.layout.unravel(posterior.distribution.values[0, 0])
    energy = jax.jit(posterior.target.energy)(position)
    assert stats["potential_energy"][0, 0] == pytest.approx(float(energy), rel=1e-4)


def funnel():
    log_variance = numpyro.sample("log_variance", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(log_variance / 2)).expand([9]).to_event())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model has no observed site")
def test_a_funnel_with_and_without_the_new_coordinates(key):
    posterior = fit(funnel, method=None)
    found = posterior.distribution.values[..., 0] / 3
    assert (found.mean(), found.std()) == pytest.approx((0, 1), abs=0.1)
    assert codes(posterior, key) == set()
    with pytest.warns(UserWarning, match="may not be the posterior"):
        fit(funnel, method=methods.nuts(reparameterize=False, target_accept_prob=0.8))


@pytest.mark.slow
def test_correlated_values_get_short_trajectories():
    x, y = regression_data(200, correlation=0.99, scales=np.geomspace(0.1, 10, 40))
    posterior, (mean, precision) = fit(linear, x, y, method=None), linear_posterior(x, y)
    white = (np.vstack(posterior.distribution.values) - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(white.mean(0), 0, atol=0.15)
    np.testing.assert_allclose(white.std(0), 1, atol=0.12)
    assert posterior.sample_stats["num_steps"].mean() < 20


@pytest.mark.slow
def test_the_acceptance_rises_until_nothing_diverges_unless_it_is_given():
    def banana():
        a, b = numpyro.sample("ab", dist.Normal().expand([2]).to_event())
        numpyro.sample("y", dist.Normal(a * b, 0.08), obs=0.0)

    with pytest.warns(UserWarning, match="diverged"):
        fit(banana, method=methods.nuts(target_accept_prob=0.8))
    assert not fit(banana, method=None).sample_stats["diverging"].any()


def test_a_hierarchy_of_many_groups_gets_nuts():
    def model(group, y):
        scale = numpyro.sample("scale", dist.HalfNormal())
        effect = numpyro.sample("effect", dist.Normal(0, scale).expand([500]).to_event())
        numpyro.sample("y", dist.Normal(effect[group], 1), obs=y)

    target = bnn.Target.from_model(model, np.arange(5000) % 500, np.zeros(5000))
    assert choose(target, None)[0].name == "nuts"
