"""Cached downloads of public datasets, by names such as `amazon2014:Beauty`."""

import http.client
import os
import re
import urllib.request
from pathlib import Path

from soda_jax.errors import SodaError, get_first_line, require, suggest_name
from soda_jax.io.filesystem import get_cache_directory, write_atomically
from soda_jax.runtime.progress import show_progress

_STANFORD_URL = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles"
_UCSD_URL = "https://mcauleylab.ucsd.edu/public_datasets/data"
# The base URL, the log's path and the catalogue's path, if any. The Amazon logs are 5-core.
_COLLECTIONS = {
    "amazon2014": (_STANFORD_URL, "reviews_{}_5.json.gz", "meta_{}.json.gz"),
    "amazon2018": (
        f"{_UCSD_URL}/amazon_v2",
        "categoryFilesSmall/{}_5.json.gz",
        "metaFiles2/meta_{}.json.gz",
    ),
    "amazon2023": (
        f"{_UCSD_URL}/amazon_2023",
        "benchmark/5core/rating_only/{}.csv.gz",
        "raw/meta_categories/meta_{}.jsonl.gz",
    ),
    "movielens": ("https://files.grouplens.org/datasets/movielens", "ml-{}.zip"),
}
_NAME_PATTERN = re.compile(r"(\w\w+):([^/\\]*)")
_DOWNLOAD_TIMEOUT_SECONDS = 60


def is_public_dataset(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME_PATTERN.fullmatch(name)) and not Path(name).exists()


def download_dataset(name: str, include_catalogue: bool) -> list[Path]:
    """Return the cached paths of the log and of the catalogue, if it is a separate file.

    If `SODA_JAX_MIRROR` is set, `$SODA_JAX_MIRROR/<collection>` replaces the base URL.
    """
    collection, _, subset = name.partition(":")
    collection = collection.lower()
    require(
        collection in _COLLECTIONS,
        f"{name} is neither a file nor a public dataset. {suggest_name(collection, _COLLECTIONS)}",
    )
    require(
        re.fullmatch(r"[\w-]+", subset, re.ASCII),
        f"{name} is not a valid dataset name; "
        "use a name such as amazon2014:Toys_and_Games or movielens:1m.",
    )
    base_url, *templates = _COLLECTIONS[collection]
    if mirror := os.environ.get("SODA_JAX_MIRROR"):
        base_url = f"{mirror.rstrip('/')}/{collection}"
    directory = get_cache_directory() / "downloads" / collection
    paths = [template.format(subset) for template in templates[: 1 + include_catalogue]]
    return [_download_file(f"{base_url}/{path}", directory / Path(path).name) for path in paths]


def _download_file(url: str, path: Path) -> Path:
    if path.exists():
        return path
    try:
        with (
            urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response,
            write_atomically(path) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            expected_size = int(response.headers.get("Content-Length", 0))
            with show_progress(f"Downloading {path.name}", expected_size) as advance_progress:
                while block := response.read(2**20):
                    advance_progress(file.write(block))
            if file.tell() < expected_size:
                raise OSError(f"the response is truncated by {expected_size - file.tell():,} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SodaError(
            f"{url} could not be downloaded ({get_first_line(error)}); check the dataset name "
            "(it is case-sensitive) and the network, or set `interactions` to a local file."
        ) from error
    return path
