"""Every method against every feature of a NumPyro model."""

import jax
import numpy as np
import numpyro
import pytest
from cases import (
    CASES,
    EMPIRICAL,
    GENERAL,
    MINIBATCH,
    codes,
    each,
    fit,
    reference_draws,
)
from contract.answers import problem_of

import numpyro_bnn as bnn

LAPLACE = tuple(name for name in GENERAL if "laplace" in name)
# Each step of a mean field visits every site, which is slow on so many.
SHORTER = {"mean_field": bnn.methods.mean_field(num_steps=600)}
# Beside those that are slow throughout.
SLOW = ("mclmc", "sgld", "sghmc", "swag", "nuts", "ivon", "von", "laplace_kron")
MAY_REPORT = dict.fromkeys(EMPIRICAL, ("variances_not_learned",))
MAY_REPORT["parallel_tempering"] = ("few_round_trips",)  # The default ladder is short here.


@pytest.mark.parametrize(
    "method", [pytest.param(m, marks=[pytest.mark.slow] * (m in SLOW)) for m in GENERAL]
)
@pytest.mark.parametrize("name", [name for name in CASES if "+" in name])
def test_matches_stock_nuts(name, method, key, request):
    if method in ("map", "laplace") or method not in (*MINIBATCH, "elliptical_slice"):
        request.getfixturevalue("unoptimized")
    case, batch_size = CASES[name], 16 if method in MINIBATCH and "subsampled" not in name else None
    if "hierarchical" in name and method == "ogn":
        with pytest.raises(ValueError, match="spread' sets the width"):
            fit(case.model, *case.args, method=method)
        return
    posterior = fit(
        case.model, *case.args, method=SHORTER.get(method, method), batch_size=batch_size
    )
    draws = jax.device_get(posterior.sample(key, 4000))
    found, excused = codes(posterior, key), None
    if method == "swag" and "hierarchical" in name:  # Minibatches shake the centre only indirectly.
        (problem,), excused = bnn.diagnose(posterior, key).problems, "hierarchical.center"
        assert repr(excused) in problem.message
        found.remove("iterates_miss_curvature")

    # These posteriors are nearly uncorrelated, so mean-field methods are held to them too. A mode
    # of a skewed posterior is not its mean.
    mean_tol = {"map": 0.5, **dict.fromkeys((*LAPLACE, "ogn"), 0.3)}.get(method, 0.2)
    for site, expected in reference_draws(name).items():
        sd = expected.std(0)
        offset = (draws[site].mean(0) - expected.mean(0)) / sd
        np.testing.assert_allclose(offset, 0, atol=mean_tol, err_msg=site)
        if site != excused and (method not in EMPIRICAL or "variances_not_learned" not in found):
            ratio = draws[site].std(0) / sd
            np.testing.assert_allclose(ratio, method != "map", atol=0.2, err_msg=site)
    for site, expected in case.params.items():
        np.testing.assert_allclose(
            (posterior.members or [posterior])[0].params[site], expected, atol=0.02
        )
        np.testing.assert_allclose(draws[site], expected, atol=0.02)
    assert found <= set(MAY_REPORT.get(method, ()))


class WithoutFirstRow(numpyro.primitives.Messenger):
    """Masks the first label of a model."""

    def process_message(self, msg):
        if msg["name"] == "y":
            msg["fn"] = msg["fn"].mask(np.arange(msg["fn"].batch_shape[0]) > 0)


def with_a_mask(model):
    return lambda x, y=None: WithoutFirstRow(model)(x, y)


@each(["mc_dropout", "bayes_binn"])
def test_a_method_with_another_aim_leaves_out_a_masked_row(method, key):
    problem = problem_of(method)
    x, y = problem.data()
    posterior = fit(with_a_mask(problem.model), x, np.r_[np.nan, y[1:]], method=method)
    problem.assert_right(posterior, key, x[1:], y[1:])


@each(["pac_bayes"])
def test_a_bound_refuses_the_features_under_which_it_would_not_hold(method):
    problem = problem_of(method)
    for model, message in [
        (with_a_mask(problem.model), "no factor or mask"),
        (lambda x, y: problem.model(numpyro.param("gain", 1.0) * x, y), "'gain'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(model, *problem.data(), method=method)
