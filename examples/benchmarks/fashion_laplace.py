"""Laplace beside laplace-torch and laplax, on Fashion-MNIST and with the same weights.

First 784-256-10, for time and memory. Then 49-16-10 on pooled pixels, for agreement. Each job has a
fresh process, so a first call holds all of its compile and ours never load torch. The peers come
from `pip install "laplace-torch[asdl]" "torch<2.13" laplax`.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import _fashion
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnn as bnn

PEER_ROWS = 10  # Of the test rows, on which laplace-torch's predictive is timed.
LANCZOS_ROWS, RANK = 5000, 20
SMALL_ROWS = 1000


def apart(fn, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def timed(fn):
    started = time.perf_counter()
    return jax.block_until_ready(fn()), time.perf_counter() - started


def repeated(fn):
    """The result, and the seconds of a first call and of the faster of two more."""
    earlier = [timed(fn)[1] for _ in range(2)]
    result, last = timed(fn)
    return result, np.array([earlier[0], min(earlier[1], last)])


def fit(model, x, y, method, batch_size=128):
    key = jax.random.key(0)
    return bnn.fit(model, key, x, y, method=method, batch_size=batch_size, progress_bar=False)


def train(model, x, y):
    posterior = fit(model, x, y, bnn.methods.map_estimate())
    return posterior.target.layout.unravel(np.asarray(posterior.distribution.mean))


def network(x, y=None, *, width, bias=True):
    """A network whose prior precision is 1 throughout, as laplax needs one number."""
    layer = partial(bnn.nn.dense, bias=bias, prior=dist.Normal())
    logits = layer("net.1", jax.nn.relu(layer("net.0", x, width)), 10)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def torch_laplace(weights, x, y, structure, precisions, backend="CurvlinopsGGN"):
    """laplace-torch's fit. ``precisions`` is the prior's: one, or one for each array."""
    import laplace
    import torch

    layers = []
    for name in ("net.0", "net.1"):
        layer = torch.nn.Linear(*weights[f"{name}.w"].shape, bias=f"{name}.b" in weights)
        layer.weight.data = torch.tensor(weights[f"{name}.w"].T.copy())
        if layer.bias is not None:
            layer.bias.data = torch.tensor(weights[f"{name}.b"])
        layers += [layer, torch.nn.ReLU()]
    rows = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y).long())
    # Whole slices, since collating a batch row by row would be a large part of the time.
    slices = [slice(start, start + 1000) for start in range(0, len(x), 1000)]
    fitted = laplace.Laplace(
        torch.nn.Sequential(*layers[:-1]),
        "classification",
        subset_of_weights="all",
        hessian_structure=structure,
        prior_precision=torch.tensor(precisions),
        backend=getattr(laplace.curvature, backend),
    )
    fitted.fit(torch.utils.data.DataLoader(rows, batch_size=None, sampler=slices))
    return fitted


def torch_probit(fitted, x):
    import torch

    return fitted(torch.from_numpy(x), pred_type="glm", link_approx="probit").numpy()


def laplax_model(input, params):
    hidden = jax.nn.relu(input @ params["net.0.w"] + params["net.0.b"])
    return hidden @ params["net.1.w"] + params["net.1.b"]


def laplax_laplace(weights, x, y, structure, **options):
    import laplax
    from loguru import logger

    logger.remove()
    weights, data = jax.device_put((weights, {"input": x, "target": y}))
    return laplax.laplace(
        laplax_model, weights, data, loss_fn="cross_entropy", curv_type=structure, **options
    )


def laplax_probit(posterior_fn, weights):
    from laplax.eval import pushforward

    steps = [pushforward.lin_setup, pushforward.lin_pred_mean, pushforward.lin_pred_var]
    moments = pushforward.set_lin_pushforward(
        laplax_model, weights, posterior_fn, {"prior_prec": 1.0}, pushforward_fns=steps, key=None
    )

    def probs(row):
        found = moments(row)
        return jax.nn.softmax(found["pred_mean"] / (1 + np.pi / 8 * found["pred_var"]) ** 0.5)

    return jax.jit(partial(jax.lax.map, probs))


def train_large(folder):
    return train(_fashion.model, *_fashion.load(folder, "train"))


def our_kronecker(folder, weights):
    x, y = jax.block_until_ready(jax.device_put(_fashion.load(folder, "train")))
    x_test, y_test = _fashion.load(folder, "t10k")
    method, key = bnn.methods.laplace("kron", start=weights), jax.random.key(0)
    posterior, fitting = repeated(lambda: fit(_fashion.model, x, y, method))
    probit, predicting = repeated(lambda: posterior.predict(key, x_test, probit=True).probs)
    drawn, drawing = repeated(lambda: posterior.predict(key, x_test).probs)
    for label, probs in {"probit": probit, "linearised draws": drawn}.items():
        nll = -np.log(probs[np.arange(len(y_test)), y_test]).mean()
        print(f"  {label}: test NLL {nll:.4f}, accuracy {np.mean(probs.argmax(1) == y_test):.4f}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"  peak memory, with the data and three fits: {peak / 1e9:.2f} GB", flush=True)
    return fitting, predicting / len(x_test), drawing / len(x_test), probit[:PEER_ROWS]


def torch_kronecker(folder, weights, backend):
    (x, y), rows = _fashion.load(folder, "train"), _fashion.load(folder, "t10k")[0][:PEER_ROWS]
    precisions = [784 / 2, 1.0, 256 / 2, 1.0]  # Those of `nn.mlp`.
    fitted, fitting = repeated(lambda: torch_laplace(weights, x, y, "kron", precisions, backend))
    probs, predicting = repeated(lambda: torch_probit(fitted, rows))
    return fitting.min(), predicting.min() / PEER_ROWS, probs


def lanczos(folder, weights, is_ours):
    (x, y), rows = _fashion.load(folder, "train"), _fashion.load(folder, "t10k")[0][:1000]
    x, y, key = x[:LANCZOS_ROWS], y[:LANCZOS_ROWS], jax.random.key(0)
    if is_ours:
        model = partial(network, width=256)
        method = bnn.methods.laplace("lowrank", rank=RANK, start=weights)
        posterior, fitting = repeated(lambda: fit(model, x, y, method))
        values = np.asarray(posterior.distribution.structure.stretch) ** -2 - 1
        predicting = repeated(lambda: posterior.predict(key, rows, probit=True).probs)[1]
    else:
        import laplax  # noqa: F401

        (posterior_fn, terms), fitting = repeated(
            lambda: laplax_laplace(weights, x, y, "lanczos", rank=RANK, key=key)
        )
        values, predict = np.asarray(terms.S), laplax_probit(posterior_fn, weights)
        rows = rows[:100]
        predicting = repeated(lambda: predict(rows))[1]
    return fitting, predicting / len(rows), np.sort(values)[::-1]


def agreement(folder):
    def pooled(part):
        x, y = (array[:SMALL_ROWS] for array in _fashion.load(folder, part))
        return x.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49), y

    (x, y), rows, key = pooled("train"), pooled("t10k")[0][:200], jax.random.key(0)
    print(f"{'':38}{'probabilities':>14}{'log evidence':>22}{'seconds to fit':>16}")
    for bias, structures in ((False, ["kron"]), (True, ["kron", "dense", "diag"])):
        model = partial(network, width=16, bias=bias)
        weights = train(model, x, y)
        for structure in structures:
            method = bnn.methods.laplace(structure, start=weights)
            ours, own = repeated(partial(fit, model, x, y, method))
            probs = ours.predict(key, rows, probit=True).probs
            label = f"  {structure}{'' if bias else ', no biases'}"
            name = {"dense": "full"}.get(structure, structure)
            peer, seconds = repeated(partial(torch_laplace, weights, x, y, name, [1.0]))
            print(
                f"{label:20}{'laplace-torch':18}{abs(probs - torch_probit(peer, rows)).max():14.1e}"
                f"{ours.log_evidence:11.2f}{peer.log_marginal_likelihood():11.2f}"
                f"{own[1]:8.2f}{seconds[1]:8.2f}"
            )
            if name := {"dense": "full", "diag": "diagonal"}.get(structure):
                (peer, _), seconds = repeated(partial(laplax_laplace, weights, x, y, name))
                gap = abs(probs - laplax_probit(peer, weights)(rows)).max()
                print(f"{label:20}{'laplax':18}{gap:14.1e}{'':22}{own[1]:8.2f}{seconds[1]:8.2f}")


def report(label, ours, peer):
    """Seconds with and without our compile, and how many times the peer's that is."""
    first, again = peer / ours
    print(f"  {label:34}{ours[0]:10.3g}{ours[1]:10.3g}{peer:10.3g}{first:10.1f}{again:10.1f}")


def main():
    folder = _fashion.parser(__doc__).parse_args().data
    weights = apart(train_large, folder)
    print(f"jax {jax.__version__}\nKronecker factors of 784-256-10 on 60,000 rows", flush=True)
    fitting, probit, drawn, probs = apart(our_kronecker, folder, weights)
    for backend in ("CurvlinopsGGN", "AsdlGGN"):
        peer_fit, peer_row, peer_probs = apart(torch_kronecker, folder, weights, backend)
        print(f"laplace-torch with {backend}; its predictive on {PEER_ROWS} rows, ours on all")
        print(f"  {'seconds':34}{'first':>10}{'again':>10}{'peer':>10}{'ratios':>20}")
        report("fit", fitting, peer_fit)
        report("probit, a row", probit, peer_row)
        report("100 linearised draws, a row", drawn, peer_row)
        print(f"  largest gap in a probability: {abs(probs - peer_probs).max():.1e}", flush=True)

    print(f"Lanczos of rank {RANK} on {LANCZOS_ROWS:,} rows: seconds at first, and again")
    for label in ("numpyro_bnn", "laplax"):
        fitting, row, values = apart(lanczos, folder, weights, label != "laplax")
        print(
            f"  {label:12} fit {fitting[0]:.3g}, {fitting[1]:.3g}; probit, a row {row[0]:.2g}, "
            f"{row[1]:.2g}; eigenvalues 1, 5, 10 and {RANK}:",
            *(f"{value:.1f}" for value in values[[0, 4, 9, -1]]),
        )
    print(f"49-16-10 on {SMALL_ROWS:,} rows: the largest gap; ours, and the peer's", flush=True)
    apart(agreement, folder)


if __name__ == "__main__":
    main()
