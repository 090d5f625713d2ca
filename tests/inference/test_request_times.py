"""Tests of the conversion of a request's times."""

import datetime

import numpy as np
import pandas as pd
import pytest

from soda_jax.errors import SodaError
from soda_jax.inference.request_times import parse_times

SECONDS = 1_706_659_200  # `date -ud 2024-01-31 +%s`


@pytest.mark.parametrize(
    "value",
    [
        *("2024-01-31", "2024-01-31 00:00", "2024-01-31T00:00:00Z", "2024-01-30T19:00:00-05:00"),
        *(SECONDS * 1000**power for power in range(4)),
        *(float(SECONDS), np.int32(SECONDS), str(SECONDS * 1000), 20240131, "20240131000000"),
        *(datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31)),
        *(np.datetime64("2024-01-31"), np.datetime64("2024-01-31", "ns")),
        *(pd.Timestamp("2024-01-31"), pd.Timestamp("2024-01-31 09:00", tz="Asia/Tokyo")),
    ],
)
def test_parse_times_accepts_every_format(value):
    assert parse_times([value], "").tolist() == [SECONDS * 10**6]


@pytest.mark.parametrize(
    ("values", "expected_seconds"),
    [
        ([0, 7, 2.5, -3], [0, 7, 2.5, -3]),
        ([0, SECONDS, SECONDS * 1000 + 500], [0, SECONDS, SECONDS + 0.5]),
        ([5 * 10**10, 2 * 10**11], [5 * 10**10, 2 * 10**11]),
        ([1901011200], [1901011200]),
    ],
)
def test_parse_times_uses_epoch_units_only_if_all_numbers_have_one(values, expected_seconds):
    assert (parse_times(values, "") / 10**6).tolist() == expected_seconds


@pytest.mark.parametrize(
    "value",
    [
        "31/01/2024",
        "",
        None,
        True,
        [1],
        np.nan,
        np.inf,
        10**20,
        10**400,
        pd.NaT,
        np.datetime64("NaT", "s"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_parse_times_rejects_invalid_value(value):
    with pytest.raises(SodaError, match=r"^The history has the .*time"):
        parse_times([1, value], "The history")
