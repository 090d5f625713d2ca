"""Declarations of the commands and their flags. `--help` imports this, so it must stay light."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from absl import flags

from soda_jax.inference.options import Options

_DEFAULT_OPTIONS = Options()


class Flag(NamedTuple):
    define: Callable[..., Any]
    default: Any
    help: str


FLAGS = {
    "interactions": Flag(
        flags.DEFINE_string,
        None,
        "A table, an archive, or a public dataset such as amazon2014:Beauty.",
    ),
    "items": Flag(flags.DEFINE_string, None, "A table of item ids, with titles and other text."),
    "vectors": Flag(
        flags.DEFINE_string,
        None,
        "A .npy matrix to use instead of text; row i is row i of --items.",
    ),
    "ids": Flag(
        flags.DEFINE_string, None, "Precomputed semantic IDs, such as LETTER's index file."
    ),
    "min_count": Flag(
        flags.DEFINE_integer, None, "Drop users and items with fewer events. The papers use 5."
    ),
    "split_dates": Flag(
        flags.DEFINE_list, None, "Start dates of validation and test, as in 2024-01-01,2024-02-01."
    ),
    "user_column": Flag(flags.DEFINE_string, None, "The user id column, if it is not detected."),
    "item_column": Flag(flags.DEFINE_string, None, "The item id column, if it is not detected."),
    "time_column": Flag(
        flags.DEFINE_string, None, "The timestamp column; 'none' uses the row order."
    ),
    "time_format": Flag(
        flags.DEFINE_string, None, "The timestamp format, such as '%d/%m/%Y %H:%M'."
    ),
    "text_columns": Flag(
        flags.DEFINE_list, None, "The columns of --items, or else of the log, that form item text."
    ),
    "where": Flag(
        flags.DEFINE_string, None, "Keep the log's rows that meet this SQL condition: price > 0."
    ),
    "event_column": Flag(flags.DEFINE_string, None, "The event type column; 'none' ignores it."),
    "rating_column": Flag(flags.DEFINE_string, None, "The rating column; 'none' ignores it."),
    "quantity_column": Flag(flags.DEFINE_string, None, "The quantity column; 'none' ignores it."),
    "negative_events": Flag(
        flags.DEFINE_list, None, "The event types that are no targets, instead of the usual ones."
    ),
    "min_rating": Flag(flags.DEFINE_float, None, "Events with a lower rating are no targets."),
    "title_column": Flag(flags.DEFINE_string, None, "The title column, if it is not detected."),
    "item_key_column": Flag(
        flags.DEFINE_string, None, "The column of --items that holds the log's item ids."
    ),
    "attribute_columns": Flag(
        flags.DEFINE_list, None, "Further columns of --items to store with each item."
    ),
    "predictions": Flag(
        flags.DEFINE_string, None, "Another system's recommendations, to score on the same targets."
    ),
    "write_histories": Flag(
        flags.DEFINE_string, None, "Only write the targets' histories to this file, as JSON Lines."
    ),
    "data": Flag(flags.DEFINE_string, None, "A dataset directory written by `prepare`."),
    "out": Flag(flags.DEFINE_string, None, "The output path."),
    "gin_file": Flag(
        flags.DEFINE_multi_string, [], "A method, then any add-ons. Override with --gin.NAME=VALUE."
    ),
    "run": Flag(flags.DEFINE_string, None, "A run directory written by `train`."),
    "split": Flag(flags.DEFINE_string, "test", "valid or test."),
    "beam": Flag(flags.DEFINE_integer, None, "The beam width; by default that of the run."),
    "constrained": Flag(
        flags.DEFINE_boolean, True, "Decode only IDs of items; --noconstrained decodes any."
    ),
    "rescore": Flag(
        flags.DEFINE_boolean, True, "Use the run's scorers; --norescore ranks by the beam alone."
    ),
    "budget_minutes": Flag(
        flags.DEFINE_float, None, "The time that the default recipe is sized for; by default 20."
    ),
    "refit": Flag(
        flags.DEFINE_boolean,
        None,
        "Then learn from all events, to recommend; the default recipe does.",
    ),
    "temperature": Flag(
        flags.DEFINE_float,
        _DEFAULT_OPTIONS.temperature,
        "Above 0, sample items instead of ranking them.",
    ),
    "seed": Flag(flags.DEFINE_integer, _DEFAULT_OPTIONS.seed, "The random seed for sampling."),
    "grid": Flag(
        flags.DEFINE_multi_string, [], "NAME=A,B,C, or NAME=LOW..HIGH, or a file of such lines."
    ),
    "trials": Flag(flags.DEFINE_integer, None, "Let Optuna sample and prune this many trials."),
    "seeds": Flag(flags.DEFINE_integer, 1, "Runs per trial, with consecutive seeds."),
    "runs": Flag(
        flags.DEFINE_list,
        None,
        "Comma-separated runs or sweeps, as PATH or NAME=PATH. The first on a log is its base.",
    ),
    "history": Flag(flags.DEFINE_list, None, "Comma-separated item ids, oldest first."),
    "histories": Flag(
        flags.DEFINE_string, None, 'A file of lines like {"user": "u", "history": ["a", "b"]}.'
    ),
    "like": Flag(
        flags.DEFINE_multi_string, [], "An item by words of its title. Repeat it, oldest first."
    ),
    "user": Flag(flags.DEFINE_string, None, "A user id of the run's log, for their history."),
    "all_users": Flag(flags.DEFINE_boolean, False, "Every user of the run's log."),
    "item": Flag(flags.DEFINE_string, None, "An item id."),
    "filter": Flag(
        flags.DEFINE_multi_string, [], "A condition such as category=Tea or price<20. Repeatable."
    ),
    "explain": Flag(
        flags.DEFINE_boolean, False, "Name the history items and scorers behind each result."
    ),
    "rollback": Flag(flags.DEFINE_boolean, False, "Serve the version before the latest update."),
    "allow": Flag(
        flags.DEFINE_list,
        _DEFAULT_OPTIONS.allow,
        "Recommend only these ids, or the lines of @FILE.",
    ),
    "block": Flag(
        flags.DEFINE_list, _DEFAULT_OPTIONS.block, "Exclude these ids, or the lines of @FILE."
    ),
    "skip_unknown": Flag(
        flags.DEFINE_boolean, _DEFAULT_OPTIONS.skip_unknown, "Ignore ids that are not in the run."
    ),
    "withdraw": Flag(flags.DEFINE_list, None, "Ids, or @FILE, to stop recommending."),
    "restore": Flag(flags.DEFINE_list, None, "Withdrawn ids, or @FILE, to recommend again."),
    "mesh": Flag(
        flags.DEFINE_list, None, "Axis sizes, such as fsdp=-1,tensor=2; by default data=-1."
    ),
    "host": Flag(flags.DEFINE_string, "127.0.0.1", "The address to listen on."),
    "port": Flag(flags.DEFINE_integer, 8000, "The port to listen on; 0 selects a free port."),
    "k": Flag(flags.DEFINE_integer, _DEFAULT_OPTIONS.k, "How many items to recommend."),
    "exclude_seen": Flag(
        flags.DEFINE_boolean,
        _DEFAULT_OPTIONS.exclude_seen,
        "Exclude the history's items, or --noexclude_seen; by default as validation chose.",
    ),
    "source": Flag(
        flags.DEFINE_string,
        None,
        "A T5X checkpoint to read; or a run or .safetensors file to write as one.",
    ),
    "json": Flag(flags.DEFINE_boolean, False, "Print only JSON on standard output."),
    "import": Flag(
        flags.DEFINE_multi_string,
        [],
        "A module name or .py file to import first, for custom classes. Repeatable.",
    ),
}
_COMMON_FLAGS = ("import",)
_MOVED_DATA_HELP = "Comma-separated dataset directories, for those that have moved since training."
_CATALOGUE_COLUMN_FLAGS = ("item_key_column", "title_column", "text_columns")
_READING_FLAGS = (
    "where",
    "user_column",
    "item_column",
    "time_column",
    "time_format",
    "event_column",
    "rating_column",
    "quantity_column",
    "negative_events",
    "min_rating",
    *_CATALOGUE_COLUMN_FLAGS,
    "attribute_columns",
)
_SOURCE_FLAGS = "items", "vectors", "ids", "min_count", "split", "split_dates", *_READING_FLAGS
_SPLIT_HELP = {
    "split": "time, last_item (the papers') or user; by default time if there are times."
}


class Command(NamedTuple):
    group: str
    """The command's function is `run_<name>` in `soda_jax.cli.<group>_commands`."""
    summary: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    defaults: Mapping[str, Any] = {}
    """Overrides of the defaults in `FLAGS`."""
    multi_host: bool = False
    """Whether the function calls `initialize_jax(multi_host=True)`, which `--import` must too."""
    help_texts: Mapping[str, str] = {}
    """Overrides of the help texts in `FLAGS`."""

    @property
    def flag_names(self) -> tuple[str, ...]:
        return *self.required, *self.optional, *_COMMON_FLAGS

    def get_default(self, flag: str) -> Any:
        return self.defaults.get(flag, FLAGS[flag].default)

    def get_help(self, flag: str) -> str:
        return self.help_texts.get(flag, FLAGS[flag].help)


COMMANDS = {
    "prepare": Command(
        "item",
        "Read interactions and items into a dataset directory.",
        ("interactions", "out"),
        (*_SOURCE_FLAGS, "json"),
        {"split": None},
        help_texts=_SPLIT_HELP,
    ),
    "train": Command(
        "training",
        "Train a tokenizer and a recommender, or resume a run.",
        ("data", "out"),
        ("gin_file", "budget_minutes", "refit"),
        multi_host=True,
    ),
    "evaluate": Command(
        "evaluation",
        "Score a run, and baselines, on held-out events.",
        ("run",),
        (
            *("split", "data", "beam", "constrained", "rescore", "temperature"),
            *("predictions", "write_histories", "mesh", "json"),
        ),
        multi_host=True,
    ),
    "recommend": Command(
        "recommend",
        "Recommend items for one history or many.",
        ("run",),
        (
            *("history", "like", "user", "histories", "all_users", "out", "k", "exclude_seen"),
            *("filter", "allow", "block", "explain", "skip_unknown", "temperature", "seed"),
            *("mesh", "json"),
        ),
        multi_host=True,
        help_texts={"out": "A .parquet file to write the recommendations to."},
    ),
    "pipeline": Command(
        "training",
        "Run those four in order; with no input, on a synthetic dataset.",
        (),
        ("interactions", *_SOURCE_FLAGS, "data", "out", "gin_file", "budget_minutes", "refit"),
        {"split": None},
        multi_host=True,
        help_texts=_SPLIT_HELP,
    ),
    "tokenize": Command(
        "item",
        "Write semantic IDs for text or vectors, or a run's, as .parquet or LETTER's .json.",
        ("out",),
        ("items", "vectors", "item_column", *_CATALOGUE_COLUMN_FLAGS, "gin_file", "run"),
        multi_host=True,
    ),
    "add-items": Command(
        "item",
        "Add items to a run without training, or withdraw some.",
        ("run",),
        (
            "items",
            "vectors",
            "item_column",
            *_CATALOGUE_COLUMN_FLAGS,
            "attribute_columns",
            "withdraw",
            "restore",
            "json",
        ),
    ),
    "update": Command(
        "item",
        "Learn from new events and items, keeping every ID; or roll that back.",
        ("run",),
        (
            *("interactions", *_READING_FLAGS, "items", "vectors", "withdraw", "restore"),
            *("rollback", "json"),
        ),
        help_texts={"interactions": "A table of new events. Those that the run has count once."},
    ),
    "similar": Command(
        "recommend",
        "List an item's nearest neighbours.",
        ("run",),
        ("item", "like", "k", "filter", "allow", "block", "json"),
        help_texts={"like": "The item by words of its title, instead of --item."},
    ),
    "serve": Command(
        "serve", "Serve recommendations over HTTP.", ("run",), ("host", "port", "exclude_seen")
    ),
    "export": Command(
        "run",
        "Write a run's search as StableHLO with its tables, for JAX alone.",
        ("run", "out"),
        ("k", "exclude_seen"),
    ),
    "report": Command(
        "run",
        "Write one HTML page about one run or several comma-separated runs.",
        ("run",),
        ("out", "split", "data"),
        {"out": "report.html"},
        help_texts={
            "run": "Comma-separated run directories written by `train`.",
            "out": "A .html page; or a .csv or .tex file, for only the accuracy tables.",
            "data": _MOVED_DATA_HELP,
        },
    ),
    "sweep": Command(
        "experiment",
        "Run a grid search or an Optuna search, with one or more seeds.",
        ("data", "out"),
        ("gin_file", "grid", "trials", "seeds", "json"),
    ),
    "compare": Command(
        "experiment",
        "Compare runs by means, confidence intervals and paired tests.",
        ("runs",),
        ("split", "data", "exclude_seen", "out", "json"),
        {"exclude_seen": False},
        help_texts={
            "exclude_seen": "Exclude the items in each history.",
            "out": "A .csv or .tex file to write the table to.",
            "data": _MOVED_DATA_HELP,
        },
    ),
    "cold-start": Command(
        "experiment",
        "Train without 5% of the test items, then recommend them.",
        ("data", "out"),
        ("gin_file", "json"),
    ),
    "convert": Command("run", "Read or write a T5X checkpoint.", ("source", "out"), ()),
}
