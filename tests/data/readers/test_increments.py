"""An update reads its files as `prepare` read the first ones."""

import pytest

import soda_jax
from soda_jax.data.columns import Columns, ReadingOptions
from soda_jax.data.dataset import Dataset
from soda_jax.data.merging import merge_events
from soda_jax.data.readers.increments import read_increment

HEADER = "buyer,item,date,event,rating,shop,label"
ROWS = [
    f"u{day % 3},i{day % 4},{day}/03/24 09:30,buy,{day % 5 + 1},web,Tea" for day in range(10, 30)
]


@pytest.fixture
def write_log(tmp_path):
    def write_rows(*rows, header=HEADER):
        (tmp_path / "log.csv").write_text("\n".join([header, *rows, ""]))
        return tmp_path / "log.csv"

    return write_rows


@pytest.fixture
def stored(write_log, tmp_path):
    log = write_log(*ROWS, "u0,i0,30/03/24 09:30,swap,5,web,Tea")
    columns = Columns(user="buyer", title="label")
    options = {"where": "shop = 'web'", "negative_events": ["swap"]}
    soda_jax.prepare(log, columns=columns, **options).save(tmp_path / "data")
    return Dataset.load(tmp_path / "data")


def read_log(stored, path, **overrides):
    return read_increment(stored, path, None, None, ReadingOptions(**overrides))


@pytest.mark.parametrize("date", ["02/04/24 10:00", "2024-04-02T10:00:00"])
def test_read_increment_repeats_options_and_date_format(stored, write_log, date):
    log = write_log(f"u0,new,{date},buy,3,web,Mug", f"u1,i1,{date},buy,3,till,Tea")
    events, listed = read_log(stored, log)
    assert str(events.event_columns["time"].view("M8[us]")[0]).startswith("2024-04-02T10:00")
    assert (list(listed.item_ids), list(listed.titles)) == (["new"], ["Mug"])


def test_read_increment_keeps_rating_scale_and_negative_types(stored, write_log):
    rows = "buy,2", "buy,3", "SWAP,3"
    log = write_log(*(f"u0,i0,0{day + 1}/04/24,{row},web,Tea" for day, row in enumerate(rows)))
    assert read_log(stored, log)[0].event_columns["is_target"].tolist() == [False, True, False]


def test_given_option_replaces_stored_one_for_later_updates(stored, write_log):
    log = write_log("u1,i1,02/04/24,buy,3,till,Tea")
    merged, _ = merge_events(stored, read_log(stored, log, where="shop <> 'test'")[0])
    assert len(read_log(merged, log)[0].events) == 1


def test_catalogue_does_not_need_item_columns_of_log(stored):
    items = {"id": ["new"], "title": ["Mug"]}
    events, listed = read_increment(stored, None, items, None, ReadingOptions())
    assert list(listed.titles) == ["Mug"]
    assert events.reading.columns.title == "label"


def test_read_increment_rejects_log_without_event_types(stored, write_log):
    log = write_log("u1,i1,02/04/24,3,web,Tea", header=HEADER.replace("event,", ""))
    with pytest.raises(soda_jax.SodaError, match=r"`columns\.event`"):
        read_log(stored, log)
