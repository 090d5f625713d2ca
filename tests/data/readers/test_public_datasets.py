"""Tests for public dataset downloads, against a local mirror, and for the published files."""

import gzip
import http.server
import io
import threading
import types
import zipfile

import builders
import pytest

from soda_jax import SodaError, prepare
from soda_jax.data.readers.prepare import prepare_items

REVIEW = b'{"reviewerID": "u", "asin": "a", "unixReviewTime": 1393545600}\n'
ITEMS = b'{"asin": "other", "title": "Pot"}\n{"asin": "a", "title": "Pan"}\n'
DATASET_NAMES = "amazon2014:Beauty", "amazon2018:Beauty", "amazon2023:Beauty", "movielens:1m"
REVIEWS_2014 = "/amazon2014/reviews_Beauty_5.json.gz"


def build_movielens_zip():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("ml-1m/ratings.dat", "1::7::5::978300760\n")
        archive.writestr("ml-1m/movies.dat", "6::Pot::Drama\n7::Pan::Drama\n")
        archive.writestr("ml-1m/users.dat", "1::F::1::10::48067\n")
    return content.getvalue()


UNCOMPRESSED_FILES = {
    REVIEWS_2014: REVIEW,
    "/amazon2014/meta_Beauty.json.gz": ITEMS.replace(b'"', b"'"),
    "/amazon2018/categoryFilesSmall/Beauty_5.json.gz": REVIEW,
    "/amazon2018/metaFiles2/meta_Beauty.json.gz": ITEMS * 2,
    "/amazon2023/benchmark/5core/rating_only/Beauty.csv.gz": b"user_id,parent_asin\nu,a\n",
    "/amazon2023/raw/meta_categories/meta_Beauty.jsonl.gz": ITEMS.replace(b"asin", b"parent_asin"),
}
FILES = {path: gzip.compress(content) for path, content in UNCOMPRESSED_FILES.items()}
FILES["/movielens/ml-1m.zip"] = build_movielens_zip()


@pytest.fixture
def mirror_server(monkeypatch, tmp_path):
    state = types.SimpleNamespace(requests=[], body_slice=slice(None))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if self.path not in FILES:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(FILES[self.path])))
            self.end_headers()
            self.wfile.write(FILES[self.path][state.body_slice])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("SODA_JAX_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("SODA_JAX_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_prepare_restricts_bundled_catalogue_to_log_items(mirror_server, name):
    dataset = prepare(name)
    assert (dataset.titles, dataset.protocol) == (["Pan"], "last_item")
    assert dataset.counts == {"users": 1, "items": 1, "interactions": 1}


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_prepare_caches_downloads(mirror_server, name):
    dataset = prepare(name)
    mirror_server.requests.clear()
    assert prepare(name).fingerprint == dataset.fingerprint
    assert mirror_server.requests == []


def test_prepare_skips_catalogue_download_with_items(mirror_server, tmp_path):
    (tmp_path / "items.csv").write_text("id,title\na,Mine\n")
    assert prepare("amazon2014:Beauty", tmp_path / "items.csv").titles == ["Mine"]
    assert mirror_server.requests == [REVIEWS_2014]


def test_prepare_does_not_cache_truncated_download(mirror_server, tmp_path):
    mirror_server.body_slice = slice(-5)
    with pytest.raises(SodaError, match="truncated by 5 bytes"):
        prepare("amazon2014:Beauty")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    mirror_server.body_slice = slice(None)
    assert prepare("amazon2014:Beauty").titles == ["Pan"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("amazon2014:beauty", "404.*case-sensitive"),
        ("amazon14:Beauty", "Did you mean amazon2014"),
        ("amazon2014:Toys and Games", "Toys_and_Games"),
    ],
)
def test_prepare_rejects_unknown_dataset_name(mirror_server, name, cause):
    with pytest.raises(SodaError, match=cause):
        prepare(name)


@pytest.mark.parametrize(
    ("directory", "file_names", "counts"),
    [
        ("formats/amazon2014", "reviews_Musical_Instruments_5.json.gz", (1429, 900, 10261)),
        (
            "formats/amazon2018",
            "Magazine_Subscriptions_5.json.gz meta_Magazine_Subscriptions.json.gz",
            (348, 2320 + 6, 2375),
        ),
        ("formats/amazon2023", "All_Beauty.csv.gz", (253, 356, 2535)),
        ("formats/amazon2023", "Gift_Cards.jsonl meta_Gift_Cards.jsonl.gz", (8, 1137, 10)),
        ("formats/movielens", "ml-latest-small.zip", (610, 9724, 100836)),
        ("beauty", "Beauty.inter.json Beauty.item.json", (22363, 12101, 198502)),
        ("office", "Office.inter.json Office.item.json", (4905, 2420, 53258)),
        ("pet", "Pet.inter.json", (19856, 8510, 157836)),
    ],
)
def test_prepare_reads_published_files(directory, file_names, counts):
    dataset = prepare(
        *(builders.get_shared_file(f"data/{directory}/{name}") for name in file_names.split())
    )
    assert tuple(dataset.counts.values()) == counts
    markup_fragments = "<span", "<script", '" />', "&quot;"
    assert not [
        text for text in dataset.texts if any(fragment in text for fragment in markup_fragments)
    ]


def test_prepare_items_reads_published_amazon_2014_metadata():
    path = builders.get_shared_file("data/formats/amazon2014/meta_Amazon_Instant_Video.json.gz")
    assert len(prepare_items(path).item_ids) == 30648
