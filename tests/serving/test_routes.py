"""Tests of the HTTP routes, on a trained run."""

import asyncio
import dataclasses
import itertools
import json
import shutil

import builders
import httpx
import jax
import pyarrow as pa
import pytest
from prometheus_client.parser import text_string_to_metric_families

from soda_jax import Options, Recommender, add_items
from soda_jax.serving import schemas
from soda_jax.serving.reloader import ModelReloader
from soda_jax.serving.routes import create_app
from soda_jax.serving.schemas import MAX_ALLOW_LENGTH, MAX_BLOCK_LENGTH, MAX_HISTORY_LENGTH

API_KEY = "secret"
DATASET = builders.create_small_shop()
HISTORIES = [[DATASET.item_ids[index] for index in row] for row in DATASET.log[:40].to_lists()]
BODIES = [{"history": history, "k": 1 + index % 10} for index, history in enumerate(HISTORIES)]


@pytest.fixture(scope="module")
def served_run(default_run, tmp_path_factory):
    run = shutil.copytree(default_run, tmp_path_factory.mktemp("served") / "run")
    add_items(run, pa.table({"id": ["new"], "brand": ["Acme"]}), DATASET.vectors[:1])
    return run


@pytest.fixture(scope="module")
def reloader(served_run):
    return ModelReloader(served_run)


@pytest.fixture(scope="module")
def call_client(reloader):
    """Return a function that awaits the result of its argument for an authorized client."""
    app, headers = create_app(reloader, API_KEY), {"Authorization": f"Bearer {API_KEY}"}

    async def await_call(function):
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(
            transport=transport, base_url="http://localhost", headers=headers
        ) as client:
            return await function(client)

    with asyncio.Runner() as runner:
        lifespan = app.router.lifespan_context(app)
        runner.run(lifespan.__aenter__())
        reloader.first_load.result()
        yield lambda function: runner.run(await_call(function))
        runner.run(lifespan.__aexit__(None, None, None))


@pytest.fixture
def post_requests(call_client):
    """Return a function that posts its arguments concurrently."""
    return lambda *bodies, path="/recommend": call_client(
        lambda client: asyncio.gather(*(client.post(path, json=body) for body in bodies))
    )


@pytest.fixture
def recommender(reloader, call_client):
    """The served recommender, whose searches in this thread use the server's executables."""
    with reloader.model.executables.activate():
        yield reloader.model.recommender


def test_recommend_route_isolates_concurrent_requests(post_requests, recommender):
    expected_results = recommender.recommend(HISTORIES)
    error_response, *responses = post_requests({"history": ["unknown"]}, *BODIES)
    assert error_response.status_code == 422
    assert "'unknown'" in error_response.json()["detail"]
    for body, response, expected in zip(BODIES, responses, expected_results, strict=True):
        assert response.json()["items"] == expected.items[: body["k"]]


def test_recommend_route_isolates_unexpected_exception(post_requests, monkeypatch):
    original_stream = Recommender.stream

    def fail_for_one_user(recommender, histories, options):
        if any(user == "bad" for user, _ in histories):
            raise ZeroDivisionError
        return original_stream(recommender, histories, options)

    monkeypatch.setattr(Recommender, "stream", fail_for_one_user)
    responses = post_requests(*BODIES[:5], BODIES[0] | {"user": "bad"}, *BODIES[:5])
    assert [response.status_code for response in responses] == [200] * 5 + [500] + [200] * 5


def test_batch_key_ignores_history_and_k_and_resolves_default(reloader, recommender):
    def get_key(**fields):
        return reloader.model.get_batch_key(schemas.RecommendRequest(**BODIES[0] | fields))

    default = recommender.exclude_seen
    assert get_key() == get_key(history=[], k=7, exclude_seen=default, time="2030-01-01")
    for fields in ({"exclude_seen": not default}, {"allow": []}, {"filter": ["a=b"]}):
        assert get_key(**fields) not in (get_key(), None)


def test_recommend_route_serves_valid_requests_without_compiling(post_requests):
    compile_events = []

    def record_event(name, *_, **__):
        if "compile" in name:
            compile_events.append(name)

    choices = {
        "history": ([], ["new"], ["P001"] * MAX_HISTORY_LENGTH),
        "k": (3, 21, 100),
        "temperature": (0, 0.5),
        "allow": (None, ["new"], DATASET.item_ids),
        "block": ([], (DATASET.item_ids[:500] * 2)[:MAX_BLOCK_LENGTH]),
        "exclude_seen": (True, False),
    }
    bodies = [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]
    columns = {
        "history": ["new", "P001"],
        "times": ["2030-01-31T09:30:00.123456+01:00"] * 2,
        "event_types": ["add_to_shopping_cart", None],
        "ratings": [4.5, 1],
    }
    longest = {name: values * (MAX_HISTORY_LENGTH // 2) for name, values in columns.items()}
    bodies += [{"k": 3, "allow": None, **fields} for fields in (columns, longest)]
    bodies += [{"k": 3, "allow": None, "history": ["new", "P001"], "explain": True}]
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        responses = post_requests(*bodies)
        assert not compile_events
        jax.jit(lambda x: x + 1)(0)  # Verify that the listener detects compilation.
        assert compile_events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    for body, response in zip(bodies, responses, strict=True):
        assert response.json()["popular"] == (not body["history"])
        assert body["allow"] == ["new"] or len(response.json()["items"]) == body["k"]


def test_recommend_route_samples_like_recommender(post_requests, recommender):
    (expected,) = recommender.recommend(HISTORIES[:1], temperature=2.0, seed=5)
    for response in post_requests(*[{"history": HISTORIES[0], "temperature": 2, "seed": 5}] * 3):
        assert response.json()["items"] == expected.items


@pytest.mark.parametrize(
    ("body", "status_code", "expected"),
    [
        ({"history": ["a"] * (MAX_HISTORY_LENGTH + 1)}, 422, "at most 3000"),
        ({"history": ["a" * schemas.MAX_BODY_BYTES]}, 413, "Too Large"),
        ({"history": [], "k": 101}, 422, "100"),
        ({"history": [], "block": ["a"] * (MAX_BLOCK_LENGTH + 1)}, 422, "block"),
        ({"history": [], "allow": [0] * (MAX_ALLOW_LENGTH + 1)}, 422, "at most 100000"),
        ({"history": [], "allow": [0] * 10**6}, 422, "commas"),
        ({"history": [], "filter": ["size=1"]}, 422, "size"),
        ({}, 422, "`history`, or else `user`"),
        ({"user": "unknown"}, 422, "no user 'unknown'"),
        ({"user": "U1", "times": []}, 422, "without `times`"),
        ({"history": [], "allow": ["unknown"]}, 422, "allow list"),
        (["P001"], 422, "JSON object"),
        ({"history": "P001"}, 422, "array"),
        ({"history": [], "kk": 1}, 422, "kk"),
        ({"history": ["P001"], "times": []}, 422, "1 item(s) but 0 `times`"),
        ({"history": ["P001"], "times": ["yesterday"]}, 422, "'yesterday'"),
        ({"history": ["P001"], "times": [5], "time": 4}, 422, "after its `time`"),
    ],
)
def test_recommend_route_rejects_invalid_body(post_requests, body, status_code, expected):
    (response,) = post_requests(body)
    assert response.status_code == status_code
    assert len(response.text) < 200
    assert expected in response.text


def test_recommend_request_defaults_match_options():
    history_fields = {"history", "user", "times", "time", "event_types", "ratings"}
    defaults = schemas.RecommendRequest(history=[]).model_dump(exclude=history_fields)
    assert defaults | {"block": (), "filter": ()} == dataclasses.asdict(Options())
    assert defaults["block"] == defaults["filter"] == []


def test_recommend_route_rejects_form_media_type(call_client):
    response = call_client(lambda client: client.post("/recommend", content=json.dumps(BODIES[0])))
    assert (response.status_code, "Content-Type" in response.text) == (422, True)


def test_recommend_route_uses_stored_history(post_requests, recommender):
    user = DATASET.user_ids[3]
    stored, unknown = post_requests({"user": user}, {"user": "unknown", "skip_unknown": True})
    (expected,) = recommender.recommend([recommender.get_history(user)])
    assert stored.json()["items"] == expected.items
    assert unknown.json()["popular"]


def test_recommend_route_applies_filter(post_requests):
    (response,) = post_requests(BODIES[9] | {"filter": ["brand=Acme"]})
    assert response.json()["items"] == ["new"]


def test_recommend_route_explains_only_on_request(post_requests, recommender):
    explained, plain = post_requests(BODIES[1] | {"explain": True}, BODIES[1])
    (expected,) = recommender.recommend(HISTORIES[1:2], k=2, explain=True)
    assert explained.json()["explanations"] == [x._asdict() for x in expected.explanations]
    assert list(plain.json()) == ["items", "scores", "titles", "popular"]


def test_recommend_route_accepts_longest_allow_list(post_requests):
    unknown_ids = [f"{index:064}" for index in range(MAX_ALLOW_LENGTH - 2)]
    body = {"history": ["P001"], "allow": [*unknown_ids, "P500", "P600"], "skip_unknown": True}
    assert sorted(post_requests(body)[0].json()["items"]) == ["P500", "P600"]


def test_similar_route_returns_neighbors(post_requests, recommender):
    bodies = {"item": "P001", "k": 3, "block": ["new"]}, {"item": "unknown"}
    response, error_response = post_requests(*bodies, path="/similar")
    expected = recommender.similar("P001", Options(k=3, block=["new"]))
    titles = [recommender.titles[item] for item in expected.items]
    assert response.json() == {"items": expected.items, "scores": expected.scores, "titles": titles}
    assert error_response.status_code == 422


@pytest.mark.parametrize("value", ["", "Bearer", "Bearer secre", f"Basic {API_KEY}", API_KEY])
def test_only_probes_and_docs_accept_wrong_api_key(call_client, value):
    def get_status(method, path):
        headers = {"Authorization": value}
        return call_client(lambda client: client.request(method, path, headers=headers)).status_code

    assert {get_status("GET", path) for path in ("/health", "/live", "/ready", "/docs")} == {200}
    assert {get_status("POST", path) for path in ("/recommend", "/similar")} == {401}
    assert get_status("GET", "/metrics") == 401


def test_metrics_route_counts_requests_under_bounded_labels(call_client):
    def read_counts():
        text = call_client(lambda client: client.get("/metrics")).text
        samples = (x for family in text_string_to_metric_families(text) for x in family.samples)
        return {
            (sample.labels["route"], sample.labels["status"]): sample.value
            for sample in samples
            if sample.name == "soda_jax_requests_total"
        }

    previous_count = read_counts().get(("other", "404"), 0)
    for path in ("/a", "/b"):
        call_client(lambda client, path=path: client.get(path))
    assert read_counts()["other", "404"] == previous_count + 2


def test_openapi_keeps_operation_ids_and_schemas(call_client):
    description = call_client(lambda client: client.get("/openapi.json")).json()
    operations = [x for methods in description["paths"].values() for x in methods.values()]
    operation_ids = {operation["operationId"] for operation in operations}
    assert {"health_health_get", "recommend_recommend_post"} <= operation_ids
    assert {"RecommendRequest", "RecommendResponse"} <= set(description["components"]["schemas"])


def test_live_route_fails_during_stuck_search(call_client, monkeypatch):
    monkeypatch.setattr("soda_jax.serving.batcher.RequestBatcher.get_busy_seconds", lambda _: 61)
    assert call_client(lambda client: client.get("/live")).status_code == 503
