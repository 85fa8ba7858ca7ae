"""Priors against SciPy's densities, their keys, and their starting values."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import log_density
from scipy import stats

from numpyro_bnn import nn
from numpyro_bnn.nn import priors

RNG = np.random.default_rng(0)
X, W, B = np.ones((2, 50)), RNG.normal(size=(50, 20)), RNG.normal(size=20)
UNIT = np.sqrt(2 / 50)
KEY = jax.random.key(0)


def log_prior(layer, values):
    return jax.jit(lambda: log_density(layer, (), {}, values)[0])()


def dense_sites(prior, **more):
    with handlers.trace() as sites, handlers.substitute(data={"n.w": W, "n.b": B, **more}):
        nn.dense("n", X, 20, prior=prior)
    return sites


@pytest.mark.parametrize(
    ("prior", "of_w", "of_b"),
    [
        (None, stats.norm(0, UNIT), stats.norm(0, 1)),
        (priors.Gaussian(0.3, fan_in=False), stats.norm(0, 0.3), stats.norm(0, 0.3)),
        (priors.Laplace(2.0), stats.laplace(0, 2 * UNIT), stats.laplace(0, 2)),
        (priors.StudentT(2, df=3), stats.t(3, 0, 2 * UNIT), stats.t(3, 0, 2)),
        (dist.Cauchy(1, 2), stats.cauchy(1, 2), stats.cauchy(1, 2)),
        (dist.Normal(B, 2).to_event(1), stats.norm(B, 2), stats.norm(B, 2)),
        ({"b": dist.Normal(0, 5)}, stats.norm(0, UNIT), stats.norm(0, 5)),
    ],
)
def test_density(prior, of_w, of_b):
    got = log_prior(lambda: nn.dense("n", X, 20, prior=prior), {"n.w": W, "n.b": B})
    assert got == pytest.approx(of_w.logpdf(W).sum() + of_b.logpdf(B).sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "scale"), [(priors.Hierarchical, np.array(3.0)), (priors.ARD, np.linspace(1, 4, 50))]
)
def test_density_with_learned_scales(kind, scale):
    values = {"n.w": W, "n.b": B, "n.w_scale": scale}
    got = log_prior(lambda: nn.dense("n", X, 20, prior=kind(2.0, spread=0.5)), values)
    expected = (
        stats.lognorm(0.5, scale=2).logpdf(scale).sum()
        + stats.norm(0, UNIT * scale[..., None]).logpdf(W).sum()
        + stats.norm(0, 2).logpdf(B).sum()
    )
    assert got == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("prior", "of_gain", "of_b"),
    [
        (None, stats.norm(1, 0.1), stats.norm(0, 1)),
        (dist.Normal(0, 2), stats.norm(1, 2), stats.norm(0, 2)),
        ({"gain": dist.Normal(3, 2)}, stats.norm(3, 2), stats.norm(0, 1)),
    ],
)
def test_gains_are_centred_on_one_unless_named(prior, of_gain, of_b):
    got = log_prior(lambda: nn.layer_norm("n", W, prior=prior), {"n.gain": B, "n.b": B})
    assert got == pytest.approx(of_gain.logpdf(B).sum() + of_b.logpdf(B).sum(), rel=1e-4)


def test_a_scale_can_be_traced():
    def density(prior):
        return log_density(
            lambda: nn.dense("n", X, 20, bias=False, prior=prior), (), {}, {"n.w": W}
        )

    prior = priors.Gaussian(2.0, fan_in=False)
    gradient = jax.jit(jax.grad(lambda prior: density(prior)[0]))(prior)
    assert gradient.scale == pytest.approx((W**2).sum() / 8 - W.size / 2, rel=1e-4)


def test_the_most_specific_key_wins():
    prior = {
        "*": priors.Gaussian(2.0, fan_in=False),
        "*.b": priors.Gaussian(3.0, fan_in=False),
        1: priors.Gaussian(4.0, fan_in=False),
        "n.1.w": priors.Gaussian(5.0, fan_in=False),
    }
    values = {"n.0.w": W, "n.0.b": B, "n.1.w": W[:20], "n.1.b": B}
    scales = dict(zip(values, (2, 3, 5, 4), strict=True))
    expected = sum(stats.norm(0, scales[name]).logpdf(values[name]).sum() for name in values)
    got = log_prior(lambda: nn.mlp("n", X, [20, 20], prior=prior), values)
    assert got == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("prior", "centre", "sd"),
    [
        (priors.Gaussian(100.0), 0, 50**-0.5),
        (priors.Gaussian(0.01, fan_in=False), 0, 0.01),
        (dist.Cauchy(0, 100), 0, 50**-0.5),
        (dist.Uniform(-100, 100), 0, 50**-0.5),
        (dist.Normal(5, 0.01), 5, 0.01),
    ],
)
def test_starting_values_suit_a_network(prior, centre, sd):
    sites = dense_sites(prior)
    w, b = (np.asarray(sites[name]["infer"]["init"](KEY)) for name in ("n.w", "n.b"))
    assert (w.shape, b.shape) == (W.shape, B.shape)
    assert w.mean() == pytest.approx(centre, abs=0.2 * sd)
    assert w.std() == pytest.approx(sd, rel=0.1)
    np.testing.assert_allclose(b, centre)


def test_starting_values_are_inside_the_support():
    for site in dense_sites(dist.HalfCauchy(1.0)).values():
        assert np.all(np.asarray(site["infer"]["init"](KEY)) > 0)


def test_a_learned_scale_starts_at_the_size_of_the_weights():
    sites = dense_sites(priors.Hierarchical(100.0), **{"n.w_scale": 1.0})
    w, scale = (sites[name]["infer"]["init"](KEY) for name in ("n.w", "n.w_scale"))
    assert np.std(np.asarray(w)) == pytest.approx(float(scale) * UNIT, rel=0.1)


def test_a_partly_bayesian_network_under_stock_svi():
    x = np.linspace(-1, 1, 40)[:, None]

    def model(y=None):
        with numpyro.plate("data", len(x)):
            f = nn.mlp("n", x, [8, 1], prior={"0": priors.PointEstimate()})
            numpyro.sample("y", dist.Normal(f[:, 0], 0.05), obs=y)

    @jax.jit
    def fit_and_predict(y):
        guide = AutoDelta(model, init_loc_fn=init_to_feasible)
        svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
        params = svi.run(KEY, 1000, y, progress_bar=False).params
        assert {"n.0.w", "n.0.b", "n.1.w_auto_loc"} <= set(params)
        return Predictive(model, guide=guide, params=params, num_samples=50)(KEY)["y"].mean(0)

    np.testing.assert_allclose(fit_and_predict(jnp.abs(x[:, 0])), np.abs(x[:, 0]), atol=0.1)


@pytest.mark.parametrize("network", [nn.dense, nn.conv, nn.lenet, nn.resnet])
def test_an_unknown_key_is_refused(network):
    with pytest.raises(ValueError, match=r"'typo', which matches no parameter of 'n'.*w'"):
        network("n", np.ones((1, 16, 16, 1)), 2, prior={"typo": priors.Gaussian()})


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"2": priors.Gaussian()}, r"valid keys are: .*'0', '0.b', '0.w', '1', '1.b', '1.w'"),
        ({0: priors.Gaussian(), "n.0": priors.Laplace()}, "two keys for '0'"),
        ({"0": 0.5}, r"prior\['0'\] must be an instance"),
        (priors.Gaussian, "prior must be an instance"),
        (dist.Normal(np.zeros(7), 1), r"'n.0.w' has shape \(7,\).*\(50, 20\)"),
    ],
)
def test_a_bad_prior_is_refused(prior, message):
    with pytest.raises(ValueError, match=message):
        nn.mlp("n", X, [20, 1], prior=prior)


@pytest.mark.parametrize(
    "options", [{"scale": 0}, {"scale": np.nan}, {"scale": [1, 2]}, {"df": -1}, {"fan_in": 64}]
)
def test_bad_numbers_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        priors.StudentT(**options)
