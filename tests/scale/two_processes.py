"""One of the two processes of `test_processes.py`. It holds only its share of the rows."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import fit, linear, regression_data

import numpyro_bnn as bnn

SHARES = slice(0, 130), slice(130, 203)
MAPS = bnn.methods.ensemble(bnn.methods.map_estimate(num_steps=3), num_members=3)
VON = bnn.methods.von(num_steps=300)


def main(port, number, folder):
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, number, coordinator_bind_address=f"127.0.0.1:{port}"
    )
    key, (x, y), found = jax.random.key(0), regression_data(203), {}

    mesh = jax.make_mesh((4,), ("rows",))
    shared = bnn.data.shard(mesh, x[SHARES[number]], y[SHARES[number]])
    found["held"] = sum(len(part.data) for part in shared[0].leaf.addressable_shards)
    for name in ("rows", "resumed"):
        posterior = fit(linear, *shared, method=VON, batch_size=64, mesh=mesh, checkpoint=folder)
        found[name] = posterior.sample(key, 4000)["w"]
    found["prediction"] = posterior.predict(key, x[:5]).mean
    found["ok"] = bnn.diagnose(posterior, key).ok

    mesh = jax.make_mesh((2, 2), ("members", "rows"))
    posterior = fit(linear, x, y, method=MAPS, batch_size=32, mesh=mesh)
    found["members"] = posterior.distribution.values
    with pytest.raises(ValueError, match="`y` differs between the processes"):
        fit(linear, x, y + number, method=MAPS, batch_size=32, mesh=mesh)
    with pytest.raises(ValueError, match="`rng_key` differs between the processes"):
        fit(linear, x, y, method=MAPS, batch_size=32, mesh=mesh, seed=number)
    with pytest.raises(ValueError, match="differ in their columns"):
        bnn.data.shard(jax.make_mesh((4,), ("rows",)), x[:, number:])
    np.savez(folder / f"{number}.npz", **found)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[3]), Path(sys.argv[2]))
