"""The commands that recommend from a trained run."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from json import dumps
from pathlib import Path
from typing import Any

from soda_jax.cli import printing
from soda_jax.cli.arguments import parse_mesh_axes, read_histories, read_item_ids
from soda_jax.cli.startup import initialize_jax
from soda_jax.errors import require
from soda_jax.inference.options import Options
from soda_jax.inference.results import Recommendations
lazy from soda_jax.inference.history import History, HistoryLike
lazy from soda_jax.inference.parquet_output import check_output_path, write_recommendations
lazy from soda_jax.inference.recommender import Recommender

_logger = logging.getLogger(__name__)

type _Results = Iterable[tuple[str, Recommendations]]


def run_recommend(
    run: str,
    history: list[str] | None,
    like: list[str],
    user: str | None,
    histories: str | None,
    all_users: bool,
    out: str | None,
    mesh: list[str] | None,
    json: bool,
    **option_flags: Any,
) -> None:
    require(
        sum(map(bool, (history is not None, like, user is not None, histories, all_users))) == 1,
        "`recommend` requires exactly one of --history, --like, --user, --histories and "
        "--all_users.",
    )
    options = _create_options(**option_flags)
    if out is not None:
        require(
            history is None and not like,
            "--out needs user ids; use it with --user, --histories or --all_users.",
        )
        check_output_path(out)
    initialize_jax(multi_host=True)
    recommender = Recommender(run, mesh_axes=parse_mesh_axes(mesh))
    if histories:
        _output_results(*_recommend_from_file(recommender, Path(histories), options), out)
        return
    if all_users or out:
        results = recommender.recommend_users(None if user is None else [user], options)
        _output_results(results, None, out)
        return
    titles = recommender.titles
    if user is None:
        events = History(history or [titles.find_item(title) for title in like])
    else:
        events = recommender.get_history(user, options.skip_unknown)
    (recommendations,) = recommender.stream([(user or "", events)], options)
    if json:
        print(_format_json_line(user, recommendations))
    else:
        known_ids = [item_id for item_id in events.items if item_id in titles]
        printing.print_recommendations(known_ids, recommendations, titles)


def run_similar(
    run: str, item: str | None, like: list[str], json: bool, **option_flags: Any
) -> None:
    require((item is not None) + len(like) == 1, "`similar` requires exactly one --item or --like.")
    options = _create_options(**option_flags)
    initialize_jax()
    recommender = Recommender(run)
    item_id = recommender.titles.find_item(like[0]) if item is None else item
    neighbors = recommender.similar(item_id, options)
    if json:
        print(dumps({"item": item_id, "items": neighbors.items, "scores": neighbors.scores}))
    else:
        printing.print_similar_items(item_id, neighbors, recommender.titles)


def _create_options(allow: list[str] | None, block: list[str] | None, **flags: Any) -> Options:
    allowed_ids = None if allow is None else read_item_ids(allow)
    return Options(allow=allowed_ids, block=read_item_ids(block), **flags)


def _recommend_from_file(
    recommender: Recommender, path: Path, options: Options
) -> tuple[_Results, Iterator[Any] | None]:
    """Return the results, and each line's `time` if any line has one."""
    has_times = False

    def get_time(history: HistoryLike) -> Any:
        return history.time if isinstance(history, History) else None

    def validate_history(user: str, history: HistoryLike) -> None:
        nonlocal has_times
        recommender.history_encoder.encode_history(user, history, options.skip_unknown)
        has_times |= get_time(history) is not None

    lines = read_histories(path, validate_history)
    first_line = next(lines)  # This validates all lines.
    requests, *copies = itertools.tee(itertools.chain([first_line], lines), 2 + has_times)
    results = zip(
        (user for user, _ in copies[0]), recommender.stream(requests, options), strict=True
    )
    return results, (get_time(history) for _, history in copies[1]) if has_times else None


def _output_results(results: _Results, times: Iterator[Any] | None, out: str | None) -> None:
    if out:
        list_count = write_recommendations(results, out, times)
        _logger.info(f"Wrote {list_count:,} list(s) of recommendations to {out}.")
        return
    for user, recommendations in results:
        print(_format_json_line(user, recommendations, None if times is None else next(times)))


def _format_json_line(user: str | None, recommendations: Recommendations, time: Any = None) -> str:
    record: dict[str, Any] = {"user": user} if time is None else {"user": user, "time": time}
    record |= {"items": recommendations.items, "scores": recommendations.scores}
    if recommendations.explanations is not None:
        record["explanations"] = [entry._asdict() for entry in recommendations.explanations]
    return dumps({**record, "popular": True} if recommendations.popular else record)
