"""How the time and memory of `fit` grow with ten times the weights, the rows and the draws.

The base is 784-64-10 on 30,000 rows of Fashion-MNIST in batches of 128, and 200 draws of one chain.
"""

import _fashion
import numpy as np
from _race import Contender, race_groups, steps

ROWS = 30_000
SGLD = {"num_steps": 2000, "thinning": 10, "model": 64, "data": "base"}
IVON = {"num_steps": 1500, "model": 64, "data": "base"}
MORE = {"weights": {"model": 640}, "rows": {"data": "more"}}
CHANGES = {
    "sgld": MORE | {"rows on disk": {"data": "more", "on_disk": True}, "draws": {"thinning": 1}},
    "ivon": MORE,
}
BASES = {"sgld": ("_ours.langevin", SGLD), "ivon": ("_ours.ivon", IVON)}


def datasets(group, options):
    x, y = _fashion.pixels(options.data, options.quick)
    x, count = _fashion.standardized(x[:ROWS]), min(ROWS, len(x))
    return {"base": (x, y[:count]), "more": (np.tile(x, (10, 1)), np.tile(y[:count], 10))}


def main():
    parser = _fashion.parser(__doc__, quick=True)
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each case")
    options, contenders = parser.parse_args(), {}
    for method, (function, base) in BASES.items():
        contenders[method] = Contender(method, function, base)
        for what, change in CHANGES[method].items():
            contenders[f"{method}, {what}"] = Contender(method, function, base | change)
    results = race_groups(contenders, datasets, options)

    print(f"\n{'Against the base':24}{'step':>9}{'compile':>9}{'further MB':>12}")
    for name, runs in results.items():
        if (base := results[contenders[name].group]) is not runs:
            step, first = np.median(steps(runs) / steps(base)), runs[0]
            compiling, memory = (
                first["compile"] / base[0]["compile"],
                first["peak"] - base[0]["peak"],
            )
            print(f"{name:24}{step:9.2f}{compiling:9.2f}{memory:12.0f}")


if __name__ == "__main__":
    main()
