"""A small posterior of each kind, and the models that the fixtures were fitted with.

A model here must never change, and neither must `X`, `Y` and `NEW`: the fixtures depend on them.
"""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.contrib.module import eqx_module
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_bnn as bnn
from numpyro_bnn import methods, models
from numpyro_bnn._src.runtime import sources
from numpyro_bnn.gp import kernels
from numpyro_bnn.nn import priors

FIXTURES = Path(__file__).parent / "fixtures"

STEPS = np.arange(24.0)
X = np.column_stack([np.sin(1.7 * STEPS), np.cos(0.9 * STEPS)])
Y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + 0.2 * np.sin(7.3 * STEPS**2)
NEW = np.array([[-1.2, 0.3], [0.1, -0.4], [0.8, 0.9]])
LABELS = np.array(["low", "middle", "höch"])[np.digitize(Y, [-0.4, 0.4])]
RETURNS = np.where(STEPS == 5, np.nan, 0.02 * Y)
TIMES, LATER = 1.7e9 + 86400 * STEPS, 1.7e9 + 86400 * np.array([3.0, 24.0, 30.0])


def table(x):
    return pd.DataFrame(x * [1, 50] + [0, 1e6], columns=["age", "größe"])


def mixed(x):
    """A table with each kind of column."""
    rows = np.arange(len(x))
    return pd.DataFrame(
        {
            "size": np.exp(3 * x[:, 0] ** 3) ** 2,
            "age": np.where(rows % 7 == 1, np.nan, x[:, 1]),
            "town": np.array(["Köln", "Paris", None], object)[(rows + len(x)) % 3],
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rows**2, "D"),
            "note": None,
        }
    )


def narrow(maker, *data, **options):
    """A hierarchical network with few units, which keeps its file small."""

    def make(_):
        model = replace(maker(mixed(X), *data, **options), hidden=(2, 2))
        method = methods.sghmc(precondition="kron", num_steps=400, num_chains=2, num_samples=6)
        return bnn.fit(model, jax.random.key(0), mixed(X), *data, method=method, progress_bar=False)

    return Kind(None, make, (mixed(NEW).assign(town=["paris", "Oslo", None]),))


def observe(loc, y, scale=0.3):
    with numpyro.plate("data", len(loc)):
        numpyro.sample("y", dist.Normal(loc, scale), obs=y)


def linear(x, y=None):
    observe(x @ numpyro.sample("w", dist.Normal().expand([2]).to_event(1)), y)


def network(x, y=None, activation="tanh"):
    loc = bnn.nn.mlp("net", x, [3, 1], activation=activation)[:, 0]
    observe(loc, y, numpyro.sample("noise", dist.LogNormal(-1.0, 0.5)))


def hierarchical(x, y=None):
    observe(bnn.nn.mlp("net", x, [3, 1], activation="tanh", prior=priors.Hierarchical())[:, 0], y)


def with_params(x, y=None):
    slopes = numpyro.param("slopes", lambda key: 1 + jax.random.normal(key, (2,)))
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    observe(jnp.tanh(x * slopes) @ numpyro.sample("w", dist.Normal(np.zeros(2))), y, scale)


def binary(x, y=None):
    observe(bnn.nn.mlp("net", x, [4, 1], prior=priors.Binary())[:, 0], y)


def classifier(x, y=None):
    logits = bnn.nn.dense("net", x, 2)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def factors(x, y=None):
    """A site for each kind of factor."""
    w = numpyro.sample("w", dist.Normal().expand([2]).to_event(1))
    shift, level = numpyro.sample("shift", dist.Normal()), numpyro.sample("level", dist.Normal())
    variance = numpyro.sample("variance", dist.InverseGamma(3.0, 1.0))
    rest = numpyro.sample("rate", dist.Gamma(4.0, 8.0)) + numpyro.sample("share", dist.Beta(3, 5))
    rest += numpyro.sample("shares", dist.Dirichlet(np.array([2.0, 3.0, 9.0])))[0]
    rest += 0.3 * numpyro.sample("class", dist.Categorical(np.array([0.2, 0.5, 0.3])))
    observe(x @ w + shift * x[:, 0] ** 2 + level + 0.3 * rest, y, jnp.sqrt(variance))


def clusters(y):
    """A latent class for each row, and minibatches from its own plate."""
    centers = numpyro.sample("centers", dist.Normal(np.array([-1.0, 1.0]), 0.5).to_event(1))
    with numpyro.plate("data", len(y), subsample_size=8) as rows:
        classes = numpyro.sample("classes", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(centers[classes], 0.5), obs=y[rows])


def enumerated(x, y=None):
    slopes = numpyro.sample("slopes", dist.Normal(np.array([0.0, 1.0]), 0.5).to_event(1))
    with numpyro.plate("data", len(x)):
        gate = dist.Bernoulli(logits=x[:, 1])
        expert = numpyro.sample("expert", gate, infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(slopes[expert] * x[:, 0], 0.3), obs=y)


def with_options(data, names, *, shape, link):
    """Arguments of each form: nested, text that is read while tracing, plain values, and code."""
    groups = np.unique(names, return_inverse=True)[1]
    w = numpyro.sample("w", dist.Normal(0, data["scales"][0]).expand(shape["w"]).to_event(1))
    observe(link(data["x"] @ w) + 0.1 * groups, data.get("y"), data["scales"][1])


def kernel():
    return kernels.Matern32(numpyro.sample("lengthscale", dist.LogNormal(0.0, 0.5)))


def gp_marginal(x, y=None):
    bnn.gp.marginal("y", kernel(), x, 0.3, obs=y)


def gp_latent(x, y=None):
    observe(bnn.gp.latent("f", kernel(), x), y)


def gp_sparse(x, y=None):
    lengthscale = numpyro.param("lengthscale", 1.0, constraint=dist.constraints.positive)
    observe(bnn.gp.sparse("f", kernels.RBF(lengthscale), x, X[:5]), y)


def gp_basis(x, y=None):
    observe(bnn.gp.hsgp("f", kernel(), x[:, :1], (-1.5, 1.5), num_basis=8), y)


@functools.cache
@jax.ensure_compile_time_eval()  # The first call is from a model that is being traced.
def _flax_net():
    from flax import nnx

    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), jnp.tanh, nnx.Linear(3, 1, rngs=rngs))


@functools.cache
@jax.ensure_compile_time_eval()
def _equinox_net():
    import equinox as eqx

    return eqx.nn.MLP(2, "scalar", 3, 1, jnp.tanh, key=jax.random.key(0))


def flax_network(x, y=None):
    observe(bnn.nn.flax_module("net", _flax_net())(x)[:, 0], y)


def equinox_network(x, y=None):
    observe(jax.vmap(bnn.nn.equinox_module("net", _equinox_net()))(x), y)


def equinox_features(x, y=None):
    """Its `param` site is a pytree."""
    features = jax.vmap(eqx_module("net", _equinox_net()))(x)
    observe(features * numpyro.sample("w", dist.Normal(1.0, 0.5)), y)


def adapted(x, y=None):
    """A frozen layer, and dropout."""
    trained = {"body": {"w": WIDE[:2, :3]}, "head": {"w": WIDE[2:5, :1]}}
    prior = {"body": priors.Frozen(), "head": priors.Gaussian(loc="init")}
    net = bnn.nn.parameters("net", trained, prior=prior)
    observe((bnn.nn.dropout(jnp.tanh(x @ net["body"]["w"]), 0.1) @ net["head"]["w"])[:, 0], y)


@functools.cache
@jax.ensure_compile_time_eval()
def _normalizing_net():
    from flax import nnx

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
    return nnx.Sequential(*layers)


def flax_batch_norm(x, y=None):
    observe(bnn.nn.flax_module("net", _normalizing_net())(x)[:, 0], y)


def fit(model, method, *args, **options):
    key = jax.random.key(0)
    return bnn.fit(model, key, *(args or (X, Y)), method=method, progress_bar=False, **options)


def nuts():
    return methods.nuts(num_steps=130, num_warmup=100, num_chains=2)


def ivon():
    return methods.ivon(num_steps=300)


def laplace(*structure, **options):
    return methods.laplace(*structure, num_steps=200, **options)


def ready(maker, method, x, y, **options):
    return fit(maker(x, y, **options), method, x, y)


def updated(model, method):
    first, key = fit(model, method, X[:12], Y[:12]), jax.random.key(1)
    return bnn.update(first, key, X[12:], Y[12:], method=method, forgetting=0.2, progress_bar=False)


def learned_temperature(model):
    options = {"method": ivon(), "temperatures": (0.3, 3.0), "temper": "posterior"}
    key = jax.random.key(0)
    return bnn.learn_temperature(model, key, X, Y, progress_bar=False, **options).posterior


def rescaled(_):
    model = models.classification(X, LABELS, hidden=(2,), prior=dist.Normal(0, 0.5))
    return fit(bnn.diagnostics.scale_prior(model, 2.5, X, LABELS), ivon(), X, LABELS)


def from_mcmc(model):
    mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=60, progress_bar=False)
    mcmc.run(jax.random.key(0), X, Y)
    return bnn.Posterior.from_mcmc(mcmc, X, Y)


def from_svi(model):
    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.03), Trace_ELBO())
    result = svi.run(jax.random.key(0), 200, X, Y, progress_bar=False)
    return bnn.Posterior.from_svi(svi, result, X, Y, num_samples=60)


def interrupted(model):
    posterior = fit(model, methods.sgld(num_steps=600, num_chains=2, num_samples=30), batch_size=8)
    return replace(posterior, details={**posterior.details, "interrupted": 0.4})


def on_disk(model):
    with tempfile.TemporaryFile() as file, mock.patch.object(sources, "LOADED_BYTES", 0):
        x = np.memmap(file, np.float32, "w+", shape=X.shape)
        x[:] = X
        posterior = fit(model, ivon(), x, Y, batch_size=8)
    return replace(posterior, log_evidence=-np.inf, details={"note": np.float32(0.5)})


def unfitted(maker, x, y, **options):
    """Draws near the start, which pin down what a ready-made model computes as well as a fit."""
    target = bnn.Target.from_model(maker(x, y, **options), x, y, admits=["discrete"])
    start = target.layout.ravel(target.init(jax.random.key(0)))
    noise = 0.3 * np.sin(np.arange(4.0 * len(start)) ** 2).reshape(1, 4, -1)
    classes = [site.name for site in target.structure.sites if site.support == "discrete"]
    noise[..., target.layout.indices([x for x in classes if x in target.layout.names])] = 0
    return bnn.Posterior(target, bnn.Draws(np.asarray(start + noise, np.float32)))


@dataclass(frozen=True)
class Kind:
    """How a posterior is made from ``model``, saved, loaded, and asked for a prediction."""

    model: Callable | None
    make: Callable
    new: tuple = (NEW,)
    new_kwargs: dict | None = None
    saving: dict = field(default_factory=dict)
    arguments: dict | None = None
    is_wide: bool = False

    def load(self, path):
        return bnn.load(path, self.model, arguments=self.arguments)

    def predict(self, posterior, num_samples):
        """The mean of each prediction, and how far its draws spread."""
        options = {"num_samples": num_samples, "model_kwargs": self.new_kwargs}
        found = posterior.predict(jax.random.key(0), *self.new, **options)
        return {name: np.asarray(getattr(found, name)) for name in ("mean", "std", "epistemic_std")}


def by(model, method, *args, kind=None, **options):
    return Kind(model, lambda model: fit(model, method, *args, **options), **(kind or {}))


def made(maker, method, x, y, new=NEW, **options):
    return Kind(None, lambda _: ready(maker, method, x, y, **options), (new,))


def built(maker, x, y, new=NEW, **options):
    return Kind(None, lambda _: unfitted(maker, x, y, **options), (new,))


FAMILIES = {"shift": dist.Normal, "level": dist.Delta}
OPTIONS = {"shape": {"w": (2,)}, "link": jnp.tanh}
NESTED = {"x": X, "y": Y, "scales": (2.0, 0.3)}, pd.Series(LABELS, dtype=object)
KEYED = {0: priors.ARD(2.0), "*": priors.StudentT(df=5.0), "*.b": priors.Laplace(fan_in=False)}
OTHER_PRIORS = {
    "0.w": priors.Hierarchical(),
    "0.b": dist.Cauchy(0.0, 0.5),
    "1.w": priors.PointEstimate(),
    "1.b": dist.Laplace(0.1, 2.0),
    "2.w": priors.Binary(),
    "2.b": dist.StudentT(4.0),
}
WIDE = np.sin(np.arange(27.0 * 12) ** 2).reshape(27, 12)

KINDS = {
    "nuts": by(linear, nuts(), pd.DataFrame(X, columns=["a", "b"]), Y, temperature=0.5),
    "parallel_tempering": by(
        linear, methods.parallel_tempering(num_steps=130, num_warmup=100, num_temperatures=4)
    ),
    "interrupted": Kind(linear, interrupted),
    "subspace": by(network, methods.subspace("random", rank=2, sampler=nuts(), num_steps=200)),
    "from_mcmc": Kind(network, from_mcmc),
    "from_svi": Kind(equinox_features, from_svi),
    "ivon": by(network, ivon(), batch_size=8),
    "learned_kronecker": by(
        network, methods.ivon("kron", num_steps=200), prior_scale="learn", batch_size=8
    ),
    "von": by(linear, methods.von(num_steps=20)),
    "laplace_kronecker": by(hierarchical, laplace("kron")),
    "laplace_low_rank": by(network, laplace("lowrank", rank=4)),
    "laplace_last_layer": by(network, laplace("dense", last_layer=True)),
    "swag": by(linear, methods.swag(num_steps=400, rank=4)),
    "pac_bayes": by(classifier, methods.pac_bayes(num_steps=100), X, (Y > 0).astype(int)),
    "mixture": by(linear, methods.gaussian_mixture(num_steps=30, num_components=2)),
    "ensemble": by(with_params, methods.ensemble(methods.map_estimate(num_steps=8), num_members=3)),
    "multi_laplace": by(with_params, methods.ensemble(laplace("diag"), num_members=2)),
    "mean_field": by(factors, methods.mean_field(num_steps=30, families=FAMILIES)),
    "mean_field_local": by(clusters, methods.mean_field(num_steps=30), Y, kind={"new": ()}),
    "enumerated": by(enumerated, laplace()),
    "gp_series": built(
        models.gp_regression, STEPS, Y, np.array([3.0, 30.0]), kernel="spectral_mixture"
    ),
    "dropout": by(network, methods.mc_dropout(0.2, num_steps=100)),
    "binary": by(binary, methods.bayes_binn(num_steps=30)),
    "updated": Kind(gp_sparse, lambda model: updated(model, methods.von(num_steps=30))),
    "merged": Kind(linear, lambda m: bnn.merge([fit(m, ivon(), X[i::2], Y[i::2]) for i in (0, 1)])),
    "learned_temperature": Kind(linear, learned_temperature),
    "rescaled": Kind(None, rescaled),
    "gp_marginal": by(gp_marginal, nuts()),
    "gp_latent": by(gp_latent, ivon()),
    "gp_basis": by(gp_basis, ivon()),
    "regression": made(
        models.regression,
        ivon(),
        table(X),
        pd.DataFrame({"price": 1000 * Y, "area": X[:, 0]}),
        table(NEW)[["größe", "age"]],
        hidden=(2,),
        activation=jnp.tanh,
        prior=KEYED,
        noise="student_t",
    ),
    "classification": made(models.classification, laplace(), X, Y > 0, hidden=(2,)),
    "gp_regression": made(
        models.gp_regression, ivon(), X, Y, noise="multiplicative", kernel="spectral_mixture"
    ),
    "gp_classification": made(
        models.gp_classification, ivon(), X, LABELS, num_inducing=4, hidden=(2,)
    ),
    "volatility": made(models.volatility, ivon(), TIMES, RETURNS, LATER, num_inducing=4),
    "garch": made(models.garch, nuts(), TIMES, RETURNS, LATER, order=(2, 1)),
    "regression_default": built(models.regression, X, Y, hidden=(2,)),
    "regression_priors": built(
        models.regression, X, Y, hidden=(2, 2), prior=OTHER_PRIORS, noise="constant"
    ),
    "gp_regression_default": built(models.gp_regression, X, Y),
    "gp_regression_sparse": built(
        models.gp_regression, WIDE[3:], Y, WIDE[:3], noise="additive", num_inducing=3, ard=False
    ),
    "gp_classification_latent": built(models.gp_classification, X, Y > 0, kernel="matern12"),
    "volatility_exp": built(
        models.volatility, TIMES, RETURNS, LATER, warp="exp", num_terms=np.int64(2), num_inducing=0
    ),
    "table_default": narrow(models.regression, Y),
    "table_regression": narrow(models.regression, np.round(Y), noise="mixture"),
    "table_counts": narrow(models.regression, np.round(np.exp(Y)), family="negative_binomial"),
    "table_classification": narrow(models.classification, Y > 0),
    "ordinal": narrow(models.ordinal, LABELS, order=["low", "middle", "höch"]),
    "survival": narrow(models.survival, np.exp(Y), STEPS % 3 > 0),
    "table_gp": built(models.gp_regression, mixed(X), Y, mixed(NEW)),
    "on_disk": Kind(linear, on_disk, saving={"data": True}),
    "flax": by(flax_network, laplace("kron")),
    "flax_batch_norm": by(flax_batch_norm, ivon(), batch_size=8),
    "frozen": by(adapted, ivon(), batch_size=8, validation=(NEW, Y[:3])),
    "equinox": by(equinox_network, laplace("kron")),
    "float64": by(linear, methods.von(num_steps=20), kind={"is_wide": True}),
    "without_data": by(network, ivon(), batch_size=8, kind={"saving": {"data": False}}),
    "arguments": by(
        with_options,
        methods.von(num_steps=20),
        *NESTED,
        model_kwargs=OPTIONS,
        kind={
            "new": ({"x": NEW, "scales": (2.0, 0.3)}, LABELS[:3]),
            "new_kwargs": OPTIONS,
            "arguments": {"link": jnp.tanh},
        },
    ),
}
