"""Times what a user waits for around the steps of a fit, beside what they would otherwise use.

Each contender has a fresh process, and they take turns. A figure is the median over the repeats.
The peers are blackjax and botorch.
"""

import argparse
import importlib.util
import multiprocessing
import sys
import tempfile
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import _fashion
import _jax_peers
import _worker
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive

import numpyro_bnn as bnn

sys.path.append(str(Path(__file__).parents[1]))
import bayesian_optimization as search

STEPS, ROUNDS = 1000, 30
fit = partial(bnn.fit, progress_bar=False)


def apart(fn, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def seconds(fn, clock=time.perf_counter):
    started = clock()
    jax.block_until_ready(fn())
    return clock() - started


def compare(jobs, repeats):
    """Prints the median of each figure that each job returns, and its ratio to the last job's."""
    runs = [{name: apart(*job) for name, job in jobs.items()} for _ in range(repeats)]
    *_, peer = jobs
    for name in jobs:
        for figure in runs[0][name]:
            own = np.array([run[name][figure] for run in runs])
            line = f"{name:22}{figure:28}{np.median(own):10.3g}"
            if name != peer and figure in runs[0][peer]:
                line += f"{np.median(own / [run[peer][figure] for run in runs]):8.2f} x"
            print(line, flush=True)


def table(rows=100):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 8)).astype(np.float32)
    return x, np.sin(x[:, 0]) + 0.3 * rng.normal(size=rows)


def network(x, y=None):
    f = bnn.nn.mlp("net", x, [50, 1], activation="tanh")[:, 0]
    noise = numpyro.sample("noise", dist.HalfNormal())
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(f, noise), obs=y)


def linear(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([x.shape[1]]).to_event(1))
    noise = numpyro.sample("noise", dist.HalfNormal())
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, noise), obs=y)


def counts(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([x.shape[1]]).to_event(1))
    concentration = numpyro.sample("concentration", dist.LogNormal())
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.NegativeBinomial2(5 * jnp.exp(x @ w), concentration), obs=y)


def by_hand(draws, x):
    def one(d):
        return (jnp.tanh(x @ d["net.0.w"] + d["net.0.b"]) @ d["net.1.w"] + d["net.1.b"])[:, 0]

    means = jax.vmap(one)(draws)
    return means.mean(0), jnp.sqrt(means.var(0) + jnp.mean(draws["noise"] ** 2))


def one_row(options):
    (x, y), key = table(), jax.random.key(0)
    posterior = fit(network, key, x, y, method=bnn.methods.ivon())
    draws, predictor, row = posterior.sample(key, 1000), posterior.predictor(key), x[:1]

    def both(found):
        return found.mean, found.std

    calls = {
        "by hand": partial(jax.jit(by_hand), draws, row),
        "predictor": partial(jax.jit(lambda f, x: both(f(x))), predictor, row),
        "predict": lambda: both(posterior.predict(key, row)),
    }
    times = {name: [] for name in calls}
    for _ in range(21):
        for name, call in calls.items():
            times[name].append(timeit.timeit(lambda f=call: jax.block_until_ready(f()), number=50))
    for name, own in times.items():
        ratio = np.median(np.divide(own, times["by hand"]))
        print(f"{name:22}{'ms':28}{20 * np.median(own):10.3g}{ratio:8.2f} x")


def botorch_row(x, y, seed):
    """The loop of BoTorch's first tutorial."""
    import torch
    from botorch import acquisition, fit_gpytorch_mll, models, optim
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(seed)
    x, y = torch.tensor(x), -torch.tensor(y)[:, None]
    model = models.SingleTaskGP(x, y, input_transform=models.transforms.Normalize(x.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    bounds = torch.tensor([[0.0], [1.0]]).double().expand(2, x.shape[1])
    improvement = acquisition.LogExpectedImprovement(model, y.max())
    return optim.optimize_acqf(improvement, bounds, 1, 10, 512)[0][0].numpy()


def searches(is_ours, num_seeds):
    """Only the first search is timed, with all of its compiles."""
    warnings.simplefilter("ignore")
    log, compiles, regrets = _worker.compile_log(), [], []
    if not is_ours:
        import botorch  # noqa: F401

    def propose(x, y, seed):
        log.clear()
        ours = partial(search.next_row, "GP", search.expected_improvement)
        row = (ours if is_ours else botorch_row)(x, y, seed)
        compiles.append(any(name == "backend_compile_duration" for name, *_ in log))
        return row

    def run(seed):
        regrets.append(search.optimize(propose, ROUNDS, seed).min() - search.MINIMUM)

    times = [seconds(partial(run, seed)) for seed in range(num_seeds)]
    found = {"first search, s": times[0], "later searches, s": np.median(times[1:] or times)}
    found |= {"median regret": np.median(regrets), "mean regret": np.mean(regrets)}
    return found | ({"rounds that compile": sum(compiles[:ROUNDS])} if is_ours else {})


def optimization(options):
    jobs = {"ours": (searches, True, options.seeds)}
    if importlib.util.find_spec("botorch"):
        jobs["BoTorch"] = searches, False, options.seeds
    compare(jobs, 1)


def whole_fit(name, folder, cache=None):
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    log, started = _worker.compile_log(), time.perf_counter()
    if name == "Adam":
        run = _jax_peers.adam(folder, STEPS)
    elif name == "BlackJAX":
        run = _jax_peers.blackjax_sgld(folder, STEPS, 40)  # As many draws as ours keeps.
    else:
        method = getattr(bnn.methods, name)(
            num_steps=STEPS, **({"num_chains": 1} if name == "sgld" else {})
        )
        data, key = _worker.arrays(folder, "fashion"), jax.random.key(0)

        def run():
            return fit(_fashion.model, key, *data, method=method, batch_size=128).history

    run()
    cold, peak = time.perf_counter() - started, _worker.peak_megabytes()
    if cache:
        xla = [span[1:] for span in log if span[0] == "backend_compile_duration"]
        return {
            "XLA, s": _worker.covered(xla),
            "with tracing, s": _worker.covered(x[1:] for x in log),
        }
    return {"compiled, s": min(seconds(run) for _ in range(3)), "cold, s": cold, "peak MB": peak}


def fits(options):
    x, y = _fashion.pixels(options.data)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "fashion-x", _fashion.standardized(x))
        np.save(Path(folder) / "fashion-y", y)
        names = "sgld", "ivon", "BlackJAX", "Adam"
        compare({name: (whole_fit, name, folder) for name in names}, options.repeats)
        for name in names[:2]:
            first, second = (apart(whole_fit, name, folder, f"{folder}/{name}") for _ in range(2))
            for figure, x in second.items():
                print(
                    f"{name + ', from the cache':22}{figure:28}{x:10.3g}{x / first[figure]:8.2f} x"
                )


def export(is_ours):
    warnings.simplefilter("ignore")
    import arviz as az

    (x, y), key = table(), jax.random.key(0)
    if is_ours:
        run = partial(bnn.to_arviz, fit(linear, key, x, y), key)
    else:
        sizes = {"num_warmup": 500, "num_samples": 500, "num_chains": 4}
        mcmc = MCMC(NUTS(linear), **sizes, chain_method="sequential", progress_bar=False)
        mcmc.run(key, x, y)

        def run():
            fitted = Predictive(linear, mcmc.get_samples())(key, x)
            prior = Predictive(linear, num_samples=500)(key, x)
            groups = {"posterior_predictive": fitted, "prior": prior, "constant_data": {"x": x}}
            return az.from_numpyro(mcmc, **groups, log_likelihood=True)

    return {label: seconds(lambda: run() and None) for label in ("first call, s", "second call, s")}


def arviz(options):
    compare({"to_arviz": (export, True), "Predictive and ArviZ": (export, False)}, options.repeats)


def count_summaries(options):
    x, key = table(2000)[0], jax.random.key(0)
    y = np.random.default_rng(0).negative_binomial(2, 2 / (2 + 5 * np.exp(0.5 * x[:, 0])))
    prediction = fit(counts, key, x[:1000], y[:1000]).predict(key, x[1000:])
    calls = {"interval": prediction.interval}
    calls["scores"] = partial(bnn.diagnostics.scores, prediction, y[1000:])
    for name, call in calls.items():
        print(f"{name:22}{'CPU-s for 1,000 rows':28}{seconds(call, time.process_time):10.3g}")


PARTS = {
    "predict": one_row,
    "optimization": optimization,
    "fits": fits,
    "arviz": arviz,
    "counts": count_summaries,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, help="holds Fashion-MNIST; by default made-up rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=10, help="the searches of `optimization`")
    options = parser.parse_args()
    print(f"jax {jax.__version__}")
    PARTS[options.part](options)


if __name__ == "__main__":
    main()
