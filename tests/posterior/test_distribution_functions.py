"""`cdf`, `quantile` and survival curves of a mixture, and the scores of censored times."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_bnn import Prediction, diagnostics
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.posterior.evaluation import chunks

MEANS = np.random.default_rng(0).uniform(1, 6, size=(7, 4)).astype(np.float32)


def mixture(family, parameters=MEANS):
    site = Site("y", "observed", parameters.shape[1:])
    return Prediction(jax.vmap(family)(parameters), site, print)


@pytest.mark.parametrize(
    ("family", "reference"),
    [(dist.Normal, stats.norm(MEANS)), (dist.Poisson, stats.poisson(MEANS))],
)
def test_cdf_and_quantile_are_those_of_the_mixture(family, reference, monkeypatch):
    prediction, y = mixture(family), np.array([-1, 2, 3.5, 7])
    np.testing.assert_allclose(prediction.cdf(y), reference.cdf(y).mean(0), atol=1e-6)
    curves = np.stack([reference.sf(t).mean(0) for t in (2, 5)], axis=1)
    np.testing.assert_allclose(prediction.survival([2, 5]), curves, atol=1e-6)
    for level, found in zip((0.1, 0.7), prediction.quantile([0.1, 0.7]), strict=True):
        assert np.all(reference.cdf(found - 1e-3).mean(0) < level)
        assert np.all(reference.cdf(found + 1e-3).mean(0) > level)
    assert prediction.quantile(0.5).shape == prediction.cdf(3).shape == (4,)
    monkeypatch.setattr(chunks, "BLOCK", 32)
    np.testing.assert_allclose(prediction.cdf(y), reference.cdf(y).mean(0), atol=1e-6)


def test_a_deterministic_site_counts_its_draws():
    np.testing.assert_allclose(mixture(dist.Delta).cdf(3.0), (MEANS <= 3).mean(0), atol=1e-6)


def test_bad_arguments_are_refused():
    prediction = mixture(dist.Normal)
    for y, message in (([1, 2], "does not broadcast"), (np.nan, "no gaps")):
        with pytest.raises(ValueError, match=message):
            prediction.cdf(y)
    with pytest.raises(ValueError, match="strictly between"):
        prediction.quantile([0.5, 1])


def test_scores_of_censored_times_by_hand():
    locs = np.log([[1.0, 4.0, 2.0, 3.0]], dtype=np.float32)
    prediction, fn = mixture(dist.LogNormal, locs), stats.lognorm(1, scale=np.exp(locs[0]))
    time, event = np.array([1.0, 2.0, 3.0, 4.0]), np.array([1, 0, 1, 1])
    scores = diagnostics.scores(prediction, time, event=event)
    assert scores["nll"] == pytest.approx(-np.where(event, fn.logpdf(time), fn.logsf(time)).mean())
    # Row 1 is censored, so its wrong order against the later rows does not count.
    assert scores["concordance"] == 1
    assert diagnostics.concordance(prediction, time, event=[1, 1, 1, 1]) == pytest.approx(4 / 6)
    # One of the three rows at risk is censored at time 2, so the later ones count 3/2 times.
    lasts = fn.sf(3.5)
    expected = (lasts[0] ** 2 + 1.5 * lasts[2] ** 2 + 1.5 * (1 - lasts[3]) ** 2) / 4
    found = diagnostics.integrated_brier(prediction, time, event=event, times=[3.5])
    assert found == pytest.approx(expected, rel=1e-5)
