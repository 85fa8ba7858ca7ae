"""Tables as people hold them: categories, dates, gaps and skew, from any library."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from numpyro_bnn import models

RNG = np.random.default_rng(0)
Y = RNG.normal(size=60)
TABLE = pd.DataFrame(
    {
        "size": RNG.lognormal(size=60),
        "age": np.where(np.arange(60) % 7 == 1, np.nan, RNG.integers(18, 80, 60)),
        "town": np.array(["Oslo", "Rome", "Bern", None], object)[np.arange(60) % 4],
        "zone": pd.Categorical(np.arange(60) % 18),
        "is_new": np.arange(60) % 3 == 0,
        "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(60) ** 2 // 5, "D"),
    }
)
MODEL = models.regression(TABLE, Y)


def features(model, x):
    return dict(zip(model.inputs.features, model.inputs.read(x).T, strict=True))


def test_each_kind_of_column_gives_its_features():
    found, days = features(MODEL, TABLE), np.arange(60) ** 2 // 5 + 18262
    np.testing.assert_array_equal(found["age"], TABLE.age)
    np.testing.assert_array_equal(found["age (missing)"], TABLE.age.isna())
    np.testing.assert_array_equal(found["town=rome"], TABLE.town == "Rome")
    np.testing.assert_array_equal(found["town (missing)"], TABLE.town.isna())
    np.testing.assert_array_equal(found["zone=17"], TABLE.zone == 17)
    np.testing.assert_array_equal(found["is_new"], TABLE.is_new)
    np.testing.assert_array_equal(found["sold"], 86400 * days)
    np.testing.assert_allclose(found["sold (sin of year)"], np.sin(2 * np.pi * days / 365.2425))
    assert not found["town (unseen)"].any() and "sold (sin of day)" not in found
    assert "zone    18 categories" in str(MODEL) and "age     number, with gaps" in str(MODEL)
    assert len(MODEL.coords["feature"]) == MODEL.encode_inputs(TABLE).shape[1]


AS_TEXT = TABLE.assign(zone=TABLE.zone.astype(str).astype("category"))
SPELLINGS = {
    "column order": TABLE[TABLE.columns[::-1]],
    "polars": pl.from_pandas(AS_TEXT),
    "arrow": pa.Table.from_pandas(AS_TEXT),
    "nullable types": TABLE.convert_dtypes(),
    "categorical": TABLE.astype({"town": "category"}),
    "case and spaces": TABLE.assign(town=" " + TABLE.town.str.upper()),
    "empty text": TABLE.assign(town=TABLE.town.fillna("")),
    "numbers as text": TABLE.assign(size=TABLE["size"].map(repr), is_new=TABLE.is_new.astype(str)),
    "dates as text": TABLE.assign(sold=TABLE.sold.dt.strftime("%Y-%m-%d")),
    "date objects": TABLE.assign(sold=TABLE.sold.dt.date),
    "another unit": TABLE.astype({"sold": "datetime64[s]"}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_another_spelling_of_a_table_gives_the_same_numbers(name):
    other, expected = SPELLINGS[name], MODEL.encode_inputs(TABLE)
    np.testing.assert_array_equal(MODEL.encode_inputs(other), expected)
    if name != "column order":
        np.testing.assert_array_equal(models.regression(other, Y).encode_inputs(TABLE), expected)


def test_later_rows_need_not_have_the_types_of_the_training_table():
    expected = MODEL.encode_inputs(TABLE)
    for rows in (TABLE.astype({"zone": float}), TABLE.to_numpy(), TABLE.to_numpy().tolist()):
        np.testing.assert_array_equal(MODEL.encode_inputs(rows), expected)
    alone = pd.DataFrame([TABLE.iloc[3].to_dict()])  # Its town is None, and so has no type.
    np.testing.assert_array_equal(MODEL.encode_inputs(alone), expected[3:4])
    np.testing.assert_array_equal(jax.device_put(MODEL).encode_inputs(TABLE), expected)


def test_dates_in_any_zone_are_the_same_instants():
    zoned = TABLE.assign(sold=TABLE.sold.dt.tz_localize("UTC"))
    model = models.regression(zoned, Y)
    moved = zoned.assign(
        sold=zoned.sold.dt.tz_convert(datetime.timezone(datetime.timedelta(hours=9)))
    )
    np.testing.assert_array_equal(model.encode_inputs(moved), MODEL.encode_inputs(TABLE))
    with pytest.raises(ValueError, match=r"Column 'sold' .* dates with a time zone"):
        model.encode_inputs(TABLE)


STRAYS = TABLE["size"].astype(object).mask(np.arange(60) == 4, "n/a")


@pytest.mark.parametrize(
    ("column", "message", "mended"),
    [
        (STRAYS, "is mostly numbers, but has 'n/a' in row 4", STRAYS.replace("n/a", None)),
        (TABLE.sold.dt.strftime("%d/%m/%Y"), "holds dates as text", TABLE.sold),
        (TABLE.sold.dt.strftime("%b %d, %Y"), "holds dates as text", TABLE.sold),
    ],
)
def test_an_ambiguous_column_is_refused_by_name(column, message, mended):
    with pytest.raises(ValueError, match=f"Column 'odd' of x {message}"):
        models.regression(TABLE.assign(odd=column), Y)
    assert "odd" in models.regression(TABLE.assign(odd=mended), Y).inputs.features


@pytest.mark.parametrize(
    ("values", "message", "kind", "as_categories"),
    [
        ([f"id{i}" for i in range(60)], "a new value in almost every row", "ignored", None),
        (["0", "1", "2", "3+"] * 15, "mostly numbers, but has '3\\+'", "4 categories", 4),
        (["AA", "Aa", "bb"] * 20, "'AA' and 'Aa'", "2 categories", 3),
    ],
)
def test_a_doubtful_column_brings_a_warning_that_names_it(values, message, kind, as_categories):
    with pytest.warns(UserWarning, match=f"Column 'odd' of x .*{message}"):
        assert f"odd     {kind}" in str(models.regression(TABLE.assign(odd=values), Y))
    if as_categories:
        model = models.regression(TABLE.assign(odd=pd.Categorical(values)), Y)
        assert f"odd     {as_categories} categories" in str(model)


def test_a_gap_that_training_never_had_is_the_mean_with_a_warning():
    linear = models.regression(TABLE, Y, hidden=())
    with pytest.warns(UserWarning, match="Column 'size' of x has missing values"):
        rows = linear.encode_inputs(TABLE.assign(size=np.nan))
    np.testing.assert_allclose(rows[:, 0], TABLE["size"].mean(), rtol=1e-6)
    np.testing.assert_allclose(rows[1, 1], TABLE.age.mean(), rtol=1e-6)
    with pytest.raises(ValueError, match="Column 'size' of x has 'n/a' in row 4"):
        linear.encode_inputs(TABLE.assign(size=STRAYS))


def test_rare_categories_are_pooled_and_told_from_unseen_ones():
    names = [f"c{i:03}" for i in range(150)]
    model = models.regression(pd.Series(names + names[:128]), np.arange(278.0))
    found = features(model, ["c000", "c149", "new"])
    assert [found[f"0{x}"].tolist() for x in ("=c000", " (rare)", " (unseen)")] == np.eye(
        3
    ).tolist()


def test_an_outlier_leaves_the_other_rows_their_spread():
    x = np.append(RNG.normal(size=199), 1e9)
    found = models.regression(x, np.arange(200.0)).encode_inputs(x)
    assert 0.6 < found[:-1, 0].std() < 1.1 and found[-1, 0] < 25
    np.testing.assert_allclose(found[:, 1:].std(axis=0), 1 / np.arange(1, 5), rtol=0.1)


def test_traced_numbers_are_encoded_as_on_the_host():
    x = TABLE[["size", "age"]].to_numpy()
    for model in (models.regression(x, Y), models.gp_regression(x**4, Y)):
        np.testing.assert_allclose(
            jax.jit(model.encode_inputs)(x), model.encode_inputs(x), atol=1e-4
        )
    with pytest.raises(ValueError, match="its 31 features"):
        jax.jit(MODEL.encode_inputs)(np.zeros((2, 6)))


def test_a_gp_evens_out_a_skewed_column_unless_it_is_the_only_one():
    skewed = TABLE.assign(size=TABLE["size"] ** 3)
    assert "size    number, on a log scale" in str(models.gp_regression(skewed, Y))
    assert "log scale" not in str(models.gp_regression(skewed[["size"]], Y))
    assert models.gp_regression(TABLE[["sold"]], Y).inputs.features == ["sold"]


def test_pixels_get_a_plain_network_and_indicators_do_not():
    pixels = RNG.integers(0, 17, (60, 64))
    assert "hierarchical" not in repr(models.classification(pixels, Y > 0))
    assert "hierarchical" in repr(models.classification(pixels > 8, Y > 0))


@pytest.mark.parametrize(
    ("built", "later"),
    [
        (pd.Categorical(["02134", "10001", "00501"]), [2134, 10001, 501]),
        (pd.Categorical([0.1, 0.2, 0.3]), np.float32([0.1, 0.2, 0.3])),
        (pd.Categorical(2**60 + np.arange(3)), 2**60 + np.arange(3)),
        (pd.Categorical(pd.date_range("2024", periods=3)), [f"2024-01-0{d}" for d in (1, 2, 3)]),
        (["Z\u00fcrich", "Bern", None], ["Zu\u0308rich", "BERN", "nan"]),
        (pd.cut([1, 2, 3], 3), pd.cut([1, 2, 3], 3).astype(str)),
        (
            pd.period_range("2024-01", periods=3, freq="M"),
            pd.date_range("2024", periods=3, freq="MS"),
        ),
    ],
)
def test_a_value_is_known_in_another_type(built, later):
    model = models.regression(pd.DataFrame({"a": built}), Y[:3])
    expected = model.encode_inputs(pd.DataFrame({"a": built}))
    np.testing.assert_array_equal(model.encode_inputs(pd.DataFrame({"a": later})), expected)
    assert len(np.unique(expected, axis=0)) == 3


def test_values_in_other_terms_are_not_read_in_silence():
    with pytest.raises(ValueError, match=r"Column 'age' .* built with numbers"):
        MODEL.encode_inputs(TABLE.assign(age=pd.to_timedelta(TABLE.age, "D")))
    with pytest.warns(UserWarning, match="Column 'town' of x has only categories that were not"):
        MODEL.encode_inputs(TABLE.assign(town=np.arange(60) % 4))
    with pytest.raises(ValueError, match="numbers in a format of their own"):
        models.regression(TABLE.assign(size=[f"${i % 30},000" for i in range(60)]), Y)
    with pytest.raises(ValueError, match="y has None in row 1"):
        models.classification(Y[:3], pa.chunked_array([["a", None, "b"]]).dictionary_encode())
    with pytest.warns(UserWarning, match="'Yes' and 'yes ', which count as two"):
        models.classification(Y[:3], ["Yes", "yes ", "no"])
