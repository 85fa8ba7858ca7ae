"""Times `fit` beside its peers: the step, the first call's compile, and the peak memory.

Each contender has a process of its own. Those of a group take turns, and a time is the median of
their runs. Batches hold 128 rows. A peer that is not installed is skipped: they are blackjax, and
torch with ivon-opt.
"""

import shutil
import sys
from pathlib import Path

import _fashion
import numpy as np
import uci
from _race import Contender, race_groups, steps

# By default a chain keeps every 57th step of 784-256-10, and every 123rd of LeNet, which a run of a
# few seconds must keep more often. MCLMC's lengths are in gradients.
MLP = {"num_steps": 1200, "thinning": 60}
LENET = {"num_steps": 90, "thinning": 30, "data": "images"}
CONCRETE = {"num_steps": 5000, "thinning": 20}
PIXELS = MLP | {"model": "pixels"}
CONTENDERS = {
    "optax Adam": Contender("mlp", "_jax_peers.adam", {"num_steps": 1200}),
    "sgld": Contender("mlp", "_ours.langevin", MLP),
    "sgld, plain NumPyro": Contender("mlp", "_ours.langevin", MLP | {"model": "plain"}),
    "BlackJAX SGLD": Contender("mlp", "_jax_peers.blackjax_sgld", MLP | {"num_steps": 720}),
    "sghmc": Contender("mlp", "_ours.langevin", MLP | {"name": "sghmc"}),
    "BlackJAX SGHMC": Contender("mlp", "_jax_peers.blackjax_sghmc", MLP | {"num_steps": 720}),
    "ivon": Contender("mlp", "_ours.ivon", {"num_steps": 800}),
    "NumPyro AutoNormal": Contender("mlp", "_jax_peers.auto_normal", {"num_steps": 250}),
    "ivon-opt": Contender("mlp", "_torch_peers.ivon_opt", {"num_steps": 250}),
    "sgld, LeNet": Contender("lenet", "_ours.langevin", LENET | {"model": "lenet"}),
    "BlackJAX SGLD, LeNet": Contender(
        "lenet", "_jax_peers.blackjax_sgld", LENET | {"num_steps": 5, "thinning": 5}
    ),
    "PyTorch SGD, LeNet": Contender("lenet", "_torch_peers.lenet_sgd", {"num_steps": 90}),
    "mclmc": Contender("concrete", "_ours.mclmc", CONCRETE),
    "BlackJAX MCLMC": Contender("concrete", "_jax_peers.blackjax_mclmc", CONCRETE),
    "sgld, 10^4 rows": Contender("rows", "_ours.langevin", PIXELS | {"data": "few"}),
    "sgld, 10^6 rows": Contender("rows", "_ours.langevin", PIXELS | {"data": "many"}),
}
# By row: ours, the other, and the most that the ratio of their steps should be.
ROWS = {
    "sgld": [("sgld", "optax Adam", 1.2), ("sgld", "BlackJAX SGLD", 1 / 2)],
    "sghmc": [("sghmc", "BlackJAX SGHMC", 1 / 1.8)],
    "ivon": [
        ("ivon", "optax Adam", 1.7),
        ("ivon", "NumPyro AutoNormal", 1 / 2),
        ("ivon", "ivon-opt", 1 / 2),
    ],
    "plain": [("sgld, plain NumPyro", "BlackJAX SGLD", 1 / 2)],
    "lenet": [
        ("sgld, LeNet", "BlackJAX SGLD, LeNet", 1 / 5),
        ("sgld, LeNet", "PyTorch SGD, LeNet", 1.3),
    ],
    "mclmc": [("mclmc", "BlackJAX MCLMC", 1.0)],
    "rows": [("sgld, 10^6 rows", "sgld, 10^4 rows", 1.1)],
}


def datasets(group, options):
    """The arrays that a group's contenders read, by name."""
    if group == "concrete":
        rng = np.random.default_rng(0)
        made_up = rng.normal(size=(200, 8)), rng.normal(size=200)
        data = made_up if options.quick else uci.load(options.uci, group, 0)[:2]
        return {"concrete": [x.astype(np.float32) for x in data]}
    x, y = _fashion.pixels(options.data, options.quick)
    if group == "rows":  # The images over and over, as bytes.
        sizes = {"few": 10**3, "many": 10**4} if options.quick else {"few": 10**4, "many": 10**6}
        return {name: (np.resize(x, (n, 784)), np.resize(y, n)) for name, n in sizes.items()}
    x = _fashion.standardized(x)
    if group == "lenet":
        return {"images": (x[:10_000].reshape(-1, 28, 28, 1), y[:10_000])}
    return {"fashion": (x, y)}


def compare(ours, other, most, results):
    """Prints the median ratio of runs that were next to each other in time."""
    if other not in results:
        print(f"{ours:24}{other:24}skipped")
        return
    ratios = steps(results[ours]) / steps(results[other])
    verdict = "met" if np.median(ratios) <= most else "MISSED"
    if most < 1:
        ratios, unit, goal = 1 / ratios, "faster", f"at least {1 / most:g}"
    else:
        unit, goal = "its time", f"at most {most:g}"
    found = f"{np.median(ratios):.2f} x {unit} ({ratios.min():.2f}-{ratios.max():.2f})"
    print(f"{ours:24}{other:24}{found:32}{goal:14}{verdict}")


def parse():
    parser = _fashion.parser(__doc__, quick=True)
    parser.add_argument("--uci", type=Path, help="holds `uci/concrete.npz`; by default --data")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, help="the rows to run")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with torch")
    parser.add_argument("--repeats", type=int, default=7, help="timed runs of each contender")
    options = parser.parse_args()
    options.uci, options.only = options.uci or options.data, list(options.only)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not shutil.which(options.torch_python):
        parser.error(f"--torch-python: {options.torch_python} is no program")
    has_concrete = options.quick or (options.uci and (options.uci / "uci/concrete.npz").exists())
    if "mclmc" in options.only and not has_concrete:
        print("mclmc is skipped: --uci names no folder with `uci/concrete.npz`")
        options.only.remove("mclmc")
    return options


def main():
    options = parse()
    pairs = [pair for row in options.only for pair in ROWS[row]]
    names = [name for name in CONTENDERS if any(name in pair for pair in pairs)]

    results = race_groups({name: CONTENDERS[name] for name in names}, datasets, options)
    print()
    for pair in pairs:
        compare(*pair, results)
    for name, runs in results.items():
        if CONTENDERS[name].function.startswith("_ours"):
            count = sum(run["compiles"] for run in runs[1:])
            found, verdict = f"{count} compiles", "MISSED" if count else "met"
            print(f"{name:24}{'a second fit':24}{found:32}{'none':14}{verdict}")


if __name__ == "__main__":
    main()
