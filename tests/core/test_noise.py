"""The hashed noise of large models, against SciPy's distributions."""

import jax
import numpy as np
import pytest
from scipy import stats

from numpyro_bnn._src.options import as_key
from numpyro_bnn._src.runtime import hashing, noise

SITES = {"a": np.zeros((250, 200), "f"), "b": np.zeros(50_001, "f")}


def test_words_become_their_normal_quantiles():
    ends = 2**31 + np.arange(-(2**12), 2**12, 256)
    words = np.r_[np.arange(0, 2**32, 2**16 - 1), ends].astype(np.uint32)
    u = ((words.view(np.int32) >> 7) | 1) / 2**24
    expected = stats.norm.ppf((1 + u) / 2)
    np.testing.assert_allclose(jax.jit(hashing.to_normal)(words), expected, rtol=1e-4)
    assert -expected.min() == expected.max() > 5.4


@pytest.mark.parametrize("draw", [noise.normal_like, noise.signs_like])
def test_noise_is_independent_between_places_sites_and_steps(draw, key):
    found = jax.jit(lambda: jax.vmap(lambda k: draw(k, SITES))(noise.subkeys(key, 8)))()
    series = np.concatenate([np.reshape(x, (8, -1))[:, :50_000] for x in found.values()])
    if draw is noise.normal_like:
        assert stats.kstest(series.ravel(), "norm").pvalue > 1e-3
        series = np.concatenate([series, (series**2 - 1) / 2**0.5])
    else:
        assert set(np.unique(series)) == {-1, 1}
    error, unit = 50_000**-0.5, np.eye(len(series))
    assert abs(series.mean(1)).max() < 4.5 * error
    assert abs(np.corrcoef(series) - unit).max() < 4.5 * error
    # At every lag: a stream that repeats, or is a shifted copy of the next, shows as a peak.
    spectra = np.fft.rfft(series)
    for other in (spectra, np.roll(spectra, 1, axis=0)):
        assert abs(np.fft.irfft(spectra * other.conj())[:, 1:-1]).max() / 50_000 < 6.5 * error


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg", "philox4x32"])
def test_every_kind_of_key_becomes_its_own_threefry_key(impl):
    keys = jax.random.split(jax.random.key(3, impl=impl), 50)
    words = jax.random.key_data(keys)
    found = jax.random.key_data(jax.vmap(as_key)(keys))
    assert len(np.unique(found, axis=0)) == 50
    np.testing.assert_array_equal(jax.random.key_data(as_key(words[7])), found[7])
    assert as_key(keys[0]).dtype == jax.random.key(0, impl="threefry2x32").dtype
    if words.shape[1] == 2:
        np.testing.assert_array_equal(found, words)


@pytest.mark.core
def test_the_hashes_of_nested_keys_are_not_fused_into_one_loop(key):
    """The time to vectorise such a loop grows exponentially with the depth."""

    def most_shifts_in_a_fusion(depth):
        def draw(key):
            for index in range(depth):
                key = noise.subkey(key, index)
            return hashing.words(key, (256,))

        compiled = jax.jit(jax.vmap(draw)).lower(jax.random.split(key, 50)).compile()
        return max(x.count(" shift-right-logical(") for x in compiled.as_text().split("\n}\n"))

    assert 0 < most_shifts_in_a_fusion(4) <= most_shifts_in_a_fusion(2)
