"""Modified copies of the format fixtures, for the tests of reports."""

import dataclasses
import shutil

from builders import FIXTURES

from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import read_table, write_table
from soda_jax.runs.directory import RunDirectory

RUN, DATA = FIXTURES / "format_3/default", FIXTURES / "format_3/data"
# The same log, with imported IDs.
SASREC, SASREC_DATA = FIXTURES / "format_2/sasrec", FIXTURES / "format_2/data"


def copy_run(run, destination, **fields):
    shutil.copytree(run, destination)
    RunDirectory(destination).update_manifest(**fields)
    return destination


def copy_run_to_dataset(run, destination, dataset, data):
    dataset.save(data)
    return copy_run(run, destination, data=str(data), data_fingerprint=dataset.fingerprint)


def create_other_log():
    dataset = Dataset.load(DATA)
    return dataclasses.replace(dataset, events=dataset.events[::-1].copy())


def set_titles(run, title):
    items = read_table(run / "items.parquet")
    titles = [title] * len(items)
    write_table(run / "items.parquet", {"id": items[0], "title": titles, "semantic_id": items[2]})
