"""Plain NumPyro models whose posteriors are known without this library."""

import functools
from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS

import numpyro_bnn as bnn
from numpyro_bnn import methods

NOISE, PRIOR, DROPOUT = 0.5, 2.0, 0.2


@dataclass(frozen=True)
class Row:
    """A method, and what the contract suite expects of it.

    Attributes:
        method: The method, with its defaults wherever they serve.
        gives: What it makes of a Gaussian posterior: "draws" from it, the "gaussian" itself, the
            best "diagonal" Gaussian, a diagonal one whose variances come from "squared gradients",
            or a "point". A method that aims at no posterior of such a model gives "other", and has
            its own model and answer in `contract/answers.py`.
        minibatch: Whether it is also tested on minibatches.
        slow: Whether its whole contract runs only with `-m slow`.
        core: Whether CI also runs its closed forms on both stacks, compiled as users compile them.
    """

    method: methods.Method
    gives: Literal["draws", "gaussian", "diagonal", "squared gradients", "point", "other"]
    minibatch: bool = False
    slow: bool = False
    core: bool = False


def _table(**rows):
    return {name: row.method for name, row in rows.items()}, rows


# One row here puts a method through all of `tests/contract`.
METHODS, ROWS = _table(
    map=Row(methods.map_estimate(), "point", minibatch=True),
    nuts=Row(methods.nuts(), "draws", core=True),
    hmc=Row(methods.hmc(), "draws", slow=True),
    sgld=Row(methods.sgld(), "draws", minibatch=True, core=True),
    sghmc=Row(methods.sghmc(), "draws", minibatch=True),
    mclmc=Row(methods.mclmc(), "draws", core=True),
    parallel_tempering=Row(methods.parallel_tempering(), "draws", slow=True),
    elliptical_slice=Row(methods.elliptical_slice(), "draws", slow=True),
    subspace=Row(methods.subspace("curvature", rank=64), "draws", slow=True),
    ivon=Row(methods.ivon(), "diagonal", minibatch=True, core=True),
    ivon_kron=Row(methods.ivon("kron"), "gaussian", minibatch=True, slow=True),
    von=Row(methods.von(), "gaussian", minibatch=True),
    vogn=Row(methods.vogn(), "squared gradients", minibatch=True, slow=True),
    ogn=Row(methods.ogn(), "squared gradients", minibatch=True, slow=True),
    gaussian_mixture=Row(
        methods.gaussian_mixture(num_components=2), "gaussian", minibatch=True, slow=True
    ),
    mean_field=Row(methods.mean_field(), "gaussian", minibatch=True, slow=True),
    laplace=Row(methods.laplace("dense"), "gaussian", minibatch=True, core=True),
    laplace_diag=Row(methods.laplace("diag"), "diagonal", slow=True),
    laplace_kron=Row(methods.laplace("kron"), "gaussian"),
    laplace_lowrank=Row(methods.laplace("lowrank"), "gaussian", slow=True),
    multi_laplace=Row(
        methods.ensemble(methods.laplace("dense"), num_members=2), "gaussian", slow=True
    ),
    swag=Row(methods.swag(), "diagonal", minibatch=True),
    # A linear model has no hidden layer to drop, and the noise of the masks takes long to average.
    mc_dropout=Row(
        methods.mc_dropout(DROPOUT, sites="w", num_steps=40_000), "other", minibatch=True, slow=True
    ),
    bayes_binn=Row(methods.bayes_binn(), "other", minibatch=True, slow=True),
    pac_bayes=Row(methods.pac_bayes(), "other", minibatch=True, slow=True),
)


def giving(*results):
    return tuple(name for name, row in ROWS.items() if row.gives in results)


SAMPLERS = giving("draws")
EMPIRICAL = giving("squared gradients")
OTHERS = giving("other")
GENERAL = tuple(name for name in METHODS if name not in OTHERS)
MINIBATCH = tuple(name for name, row in ROWS.items() if row.minibatch)


def each(names, core=False):
    """Runs a test for each method. With `core`, the main methods' runs are marked `core`."""
    marks = {name: [pytest.mark.core] if core and ROWS[name].core else [] for name in names}
    return pytest.mark.parametrize("method", [pytest.param(n, marks=m) for n, m in marks.items()])


def fit(model, *args, method, seed=0, **options):
    method = METHODS[method] if isinstance(method, str) else method
    return bnn.fit(model, jax.random.key(seed), *args, method=method, progress_bar=False, **options)


def codes(posterior, key):
    report = bnn.diagnose(posterior, key)
    assert all(problem.advice in " ".join(str(report).split()) for problem in report.problems)
    return {problem.code for problem in report.problems}


def linear(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, PRIOR).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


def subsampled(x, y=None, size=None):
    w = numpyro.sample("w", dist.Normal(0, PRIOR).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("data", size or len(x), subsample_size=min(100, size or len(x))) as rows:
        numpyro.sample("y", dist.Normal(x[rows] @ w, NOISE), obs=None if y is None else y[rows])


def network(x, y=None):
    """One hidden layer of 50, written as NumPyro's own examples write it."""
    w1 = numpyro.sample("w1", dist.Normal(jnp.zeros((x.shape[1], 50)), 1))
    b1 = numpyro.sample("b1", dist.Normal(jnp.zeros(50), 1))
    w2 = numpyro.sample("w2", dist.Normal(jnp.zeros(50), 1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(jnp.tanh(x @ w1 + b1) @ w2, 0.1), obs=y)


@functools.cache
def flax_network(inputs):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax may lag behind JAX.
    first, last = nnx.Linear(inputs, 16, rngs=nnx.Rngs(0)), nnx.Linear(16, 1, rngs=nnx.Rngs(1))
    return nnx.Sequential(first, jnp.tanh, last)


def regression_data(n=60, seed=0, correlation=0.5, scales=(1.0, 3.0, 0.3)):
    rng = np.random.default_rng(seed)
    mixing = np.linalg.cholesky(correlation + (1 - correlation) * np.eye(len(scales)))
    x = rng.normal(size=(n, len(scales))) @ mixing.T * scales
    return x, x @ rng.normal(size=len(scales)) + NOISE * rng.normal(size=n)


def linear_posterior(x, y, temperature=1.0, temper="likelihood"):
    """The mean and the precision of `linear`'s weights."""
    prior = np.eye(x.shape[1]) / PRIOR**2 / (temperature if temper == "posterior" else 1)
    precision = x.T @ x / (NOISE**2 * temperature) + prior
    return np.linalg.solve(precision, x.T @ y / (NOISE**2 * temperature)), precision


def assert_gaussian(draws, mean, precision, method, mean_tol=0.15, sd_tol=0.15):
    """Holds draws to a Gaussian, or to the best diagonal one if that is what the method gives."""
    draws = np.asarray(draws, float).reshape(len(draws), -1)
    sd = np.sqrt(np.diag(np.linalg.inv(precision)))
    if method in giving("diagonal", "squared gradients"):
        sd = np.diag(precision) ** -0.5
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=mean_tol)
    np.testing.assert_allclose(draws.std(0) / sd, method not in giving("point"), atol=sd_tol)


@dataclass
class Case:
    """A model, and a reference that stock NUTS samples: the same, unless it needs rewriting."""

    model: object
    args: tuple
    reference: object = None
    params: dict = field(default_factory=dict)


def _constrained(x, counts, y):
    w = numpyro.sample("w", dist.Normal(0, 1))
    scale = numpyro.sample("scale", dist.HalfNormal(2))
    share = numpyro.sample("share", dist.Dirichlet(jnp.ones(3)))
    rate = numpyro.sample("rate", dist.Uniform(0, 10))
    numpyro.deterministic("variance", scale**2)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(w * x, scale), obs=y)
        numpyro.sample("kind", dist.Categorical(share), obs=counts % 3)
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)


def _hierarchical(group, y=None):
    center = numpyro.sample("center", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfNormal(3))
    with numpyro.plate("groups", 24):
        effect = numpyro.sample("effect", dist.Normal(center, spread))
    with numpyro.plate("data", len(group)):
        numpyro.sample("y", dist.Normal(effect[group], 1), obs=y)


def _with_param(x, y=None):
    offset = numpyro.param("offset", 0.0)
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    w = numpyro.sample("w", dist.Normal(0, 1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(offset + w * x, scale), obs=y)


def _best_params(x, y):
    """Maximises the closed-form evidence of `_with_param`."""
    import scipy.optimize
    import scipy.stats

    def loss(p):
        cov = np.outer(x, x) + np.exp(2 * p[1]) * np.eye(len(x))
        return -scipy.stats.multivariate_normal.logpdf(y, np.full(len(x), p[0]), cov)

    offset, log_scale = scipy.optimize.minimize(loss, [0, 0]).x
    return {"offset": offset, "scale": np.exp(log_scale)}


def _masked(x, present, y=None):
    w = numpyro.sample("w", dist.Normal(0, 1))
    with numpyro.plate("data", len(x)), numpyro.handlers.mask(mask=present):
        numpyro.sample("y", dist.Normal(w * x, NOISE), obs=y)


def _factors(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, 1))
    numpyro.factor("penalty", -100 * (w - 0.5) ** 2)
    numpyro.factor("loss", -2 * jnp.sum((x - w * x) ** 2))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(w * x, NOISE), obs=y)


def _scanned(y):
    slope = numpyro.sample("slope", dist.Normal(0, 1))

    def step(previous, value):
        state = numpyro.sample("state", dist.Normal(0.3 * previous, 1))
        size = numpyro.sample("size", dist.LogNormal(0, 0.1))
        numpyro.sample("y", dist.Normal(state + size + 0.05 * slope, NOISE), obs=value)
        return state, None

    scan(step, 0.0, y)


def _two_sites(x, y, z):
    w = numpyro.sample("w", dist.Normal(0, 1))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=w * x), obs=y)
    with numpyro.plate("survey", len(z)):
        numpyro.sample("z", dist.Normal(w, 1), obs=z)


def _combined(cases):
    """Several cases side by side in one model, which compiles far sooner than each alone."""

    def together(models, *all_args):
        for name, model, args in zip(cases, models, all_args, strict=True):
            (model if name == "scan" else numpyro.handlers.scope(model, name, "."))(*args)

    def model(*all_args):
        together([case.model for case in cases.values()], *all_args)

    def reference(*all_args):
        together([case.reference or case.model for case in cases.values()], *all_args)

    params = {f"{name}.{site}": x for name, c in cases.items() for site, x in c.params.items()}
    return Case(model, tuple(case.args for case in cases.values()), reference, params)


def _cases():
    rng = np.random.default_rng(1)
    x = rng.normal(size=80)
    y = 0.8 * x + NOISE * rng.normal(size=80)
    group = np.arange(192) % 24
    effects = 1 + 2 * rng.normal(size=24)
    present = rng.random(80) < 0.5
    params = _best_params(x, 2 + y)

    def with_best_params(x, y):
        w = numpyro.sample("w", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(params["offset"] + w * x, params["scale"]), obs=y)

    cases = {
        "constrained": Case(_constrained, (x, rng.poisson(4, 80), y)),
        "hierarchical": Case(_hierarchical, (group, effects[group] + rng.normal(size=192))),
        "param": Case(_with_param, (x, 2 + y), with_best_params, params),
        "mask": Case(_masked, (x, present, np.where(present, y, np.nan))),
        "factor": Case(_factors, (x, y)),
        "scan": Case(_scanned, (rng.normal(size=6),)),
        "two_sites": Case(_two_sites, (x, y > 0, rng.normal(1, 1, 7))),
        "subsampled": Case(subsampled, regression_data(1000, correlation=0.0), linear),
    }
    groups = "constrained+param+mask+factor+two_sites", "hierarchical+scan+subsampled"
    return cases | {g: _combined({name: cases[name] for name in g.split("+")}) for g in groups}


CASES = _cases()


@functools.cache
def reference_draws(name):
    """Draws by NumPyro's own NUTS, which shares no code with this library."""
    case = CASES[name]
    mcmc = MCMC(
        NUTS(case.reference or case.model), num_warmup=500, num_samples=8000, progress_bar=False
    )

    @jax.jit  # Otherwise NumPyro starts the chain with hundreds of programs of one operation each.
    def run(key):
        mcmc.run(key, *jax.tree.map(jnp.asarray, case.args))
        return mcmc.get_samples()

    return jax.device_get(run(jax.random.key(1)))
