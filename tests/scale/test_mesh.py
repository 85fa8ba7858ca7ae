"""Two devices give the posterior of one."""

import jax
import numpy as np
import pytest
from cases import assert_gaussian, fit, linear, linear_posterior, regression_data, subsampled
from jax.sharding import NamedSharding, PartitionSpec

import numpyro_bnn as bnn
from numpyro_bnn._src.runtime import backend, loop

X, Y = regression_data(203)
PADDED = 224  # The rows on which `fit` runs.
NUTS = bnn.methods.nuts(num_steps=30, num_chains=3)


def mesh_of(axis):
    return jax.make_mesh((2,), (axis,))


@pytest.fixture
def placements(monkeypatch):
    """For each loop that ran: the rows of `x` that each of its devices held."""
    seen, advance = set(), loop._advance

    def spy(step, context, state, count):
        x = next(a for a in jax.tree.leaves(context) if np.ndim(a) == 2 and len(a) > 100)
        seen.add(tuple((part.device.id, len(part.data)) for part in x.addressable_shards))
        return advance(step, context, state, count)

    monkeypatch.setattr(loop, "_advance", spy)
    return seen


def test_chains_are_dealt_out_to_devices(placements, compiles):
    expected = fit(linear, X, Y, method=NUTS)
    placements.clear()
    for _ in range(2):
        compiles.clear()
        found = fit(linear, X, Y, method=NUTS, mesh=mesh_of("chains"))
    assert placements == {((0, PADDED),), ((1, PADDED),)} and not compiles
    np.testing.assert_array_equal(found.distribution.values, expected.distribution.values)


@pytest.mark.parametrize(
    ("model", "batch_size"),
    [
        (linear, 51),
        pytest.param(linear, None, marks=pytest.mark.slow),
        pytest.param(subsampled, None, marks=pytest.mark.slow),
    ],
)
def test_divided_rows_count_once(model, batch_size, placements, key):
    method = bnn.methods.von(num_steps=300)
    posterior = fit(model, X, Y, method=method, batch_size=batch_size, mesh=mesh_of("rows"))
    half = PADDED // 2 if model is linear else 102
    assert placements == {((0, half), (1, half))}
    assert_gaussian(posterior.sample(key, 1000)["w"], *linear_posterior(X, Y), "von")


@pytest.mark.slow
@pytest.mark.parametrize("on_devices", ["shard", "device_put"])
def test_rows_that_are_on_devices_already_stay_there(on_devices, placements, key):
    mesh, x, y = mesh_of("rows"), X[:202], Y[:202]
    if on_devices == "shard":
        args = bnn.data.shard(mesh, x, y)
    else:
        args = jax.device_put((x, y), NamedSharding(mesh, PartitionSpec("rows")))
    posterior = fit(linear, *args, method="laplace")
    assert placements == {((0, 101), (1, 101))}
    mean, precision = linear_posterior(x, y)
    assert_gaussian(posterior.sample(key, 1000)["w"], mean, precision, "laplace")
    np.testing.assert_allclose(posterior.predict(key, args[0]).mean, x @ mean, atol=0.02)


@pytest.mark.slow
def test_members_are_dealt_out_to_devices(placements, key):
    method = bnn.methods.ensemble(bnn.methods.map_estimate(num_steps=3), num_members=3)
    found = fit(linear, X, Y, method=method, mesh=mesh_of("members")).distribution.values
    assert placements == {((0, PADDED),), ((1, PADDED),)}
    np.testing.assert_array_equal(found, fit(linear, X, Y, method=method).distribution.values)
    assert len(np.unique(found[..., 0])) == 3


@pytest.mark.slow
def test_temperatures_of_a_sweep_are_dealt_out_to_devices(placements, key):
    settings = {"method": NUTS, "validation": (X[:50], Y[:50] + 1), "progress_bar": False}
    settings["temperatures"] = [0.1, 300.0, 1e5]
    found = bnn.learn_temperature(linear, key, X, Y, mesh=mesh_of("temperatures"), **settings)
    assert placements == {((0, 203),), ((1, 203),)}
    expected = bnn.learn_temperature(linear, key, X, Y, **settings)
    np.testing.assert_array_equal(found.scores, expected.scores)


@pytest.mark.slow
def test_the_rungs_of_a_ladder_are_divided(placements, key):
    method = bnn.methods.parallel_tempering(num_steps=600, num_temperatures=4, num_chains=1)
    posterior = fit(linear, X, Y, method=method, mesh=mesh_of("temperatures"))
    assert placements == {((0, 203), (1, 203))}
    draws = posterior.distribution.values[0]
    assert_gaussian(draws, *linear_posterior(X, Y), "parallel_tempering", 0.3, 0.2)


@pytest.mark.slow
def test_chains_in_lockstep_are_dealt_out_too(monkeypatch, placements):
    monkeypatch.setattr(backend, "vectorizes_chains", lambda: True)
    method = bnn.methods.mclmc(num_steps=2000, num_chains=4)
    values = fit(linear, X, Y, method=method, mesh=mesh_of("chains")).distribution.values
    assert placements == {((0, PADDED),), ((1, PADDED),)} and len(np.unique(values[:, -1, 0])) == 4
    assert_gaussian(values.reshape(-1, 3), *linear_posterior(X, Y), "mclmc")


def test_an_axis_with_nothing_to_divide_is_reported():
    with pytest.warns(UserWarning, match="has no members that it can divide"):
        fit(linear, X, Y, method=NUTS, mesh=mesh_of("members"))


def test_a_bad_mesh_is_refused():
    with pytest.raises(ValueError, match=r"axes \['x'\].*'rows'.*'chains'"):
        fit(linear, X, Y, method=NUTS, mesh=mesh_of("x"))
    with pytest.raises(ValueError, match=r"`mesh` must be a `jax\.sharding\.Mesh`"):
        fit(linear, X, Y, method=NUTS, mesh=jax.devices())
    with jax.set_mesh(mesh_of("rows")), pytest.raises(ValueError, match="Call this outside it"):
        fit(linear, X, Y, method=NUTS)
    with pytest.raises(ValueError, match="equally many rows"):
        bnn.data.shard(mesh_of("rows"), X, Y[:5])
