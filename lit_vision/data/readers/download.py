"""Downloads the built-in datasets."""

import hashlib
import tarfile
import time
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import urlopen

import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from lit_vision.support.console import log_info, track_progress
from lit_vision.support.errors import build_download_error
from lit_vision.support.files import READ_ERRORS, get_cache_directory, lock_cache_entry
from lit_vision.support.hub import build_hub_error, limit_hub_timeouts

MANUAL_DOWNLOAD_HINT = "the files here and give their directory as --data.source"
FLOWERS_URL = "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
FLOWERS_SHA256 = "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c"
HUB_FILES = ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet")
TIMEOUT_SECONDS = 30  # for each read from the socket
RETRY_DELAYS_SECONDS = (0, 1, 4)  # before each attempt


def download_flowers() -> Path:
    """Return the directory of the extracted `flowers` dataset, downloading it if it is not cached."""
    with lock_cache_entry("flowers") as directory:
        if not directory.exists():
            log_info(FLOWERS_URL, topic="Fetching")
            # The rename is atomic, so the cache never contains a partial copy.
            with TemporaryDirectory(dir=directory.parent) as temporary_directory:
                archive_path = Path(temporary_directory, "photos.tgz")
                extracted_directory = Path(temporary_directory, "photos")
                download_file(FLOWERS_URL, FLOWERS_SHA256, archive_path)
                with tarfile.open(archive_path) as archive:
                    archive.extractall(extracted_directory, filter="data")
                extracted_directory.rename(directory)
    return directory


def download_file(url: str, sha256: str, path: Path) -> None:
    """Download `url` to `path` with retries, and verify its checksum."""
    for delay in RETRY_DELAYS_SECONDS:
        time.sleep(delay)
        try:
            _fetch_url(url, path)
            break
        except (OSError, HTTPException) as error:
            is_client_error = isinstance(error, HTTPError) and error.code < 500
            if is_client_error or delay == RETRY_DELAYS_SECONDS[-1]:
                raise build_download_error(url, error, MANUAL_DOWNLOAD_HINT) from error
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            reason = ValueError("the download is complete, but has the wrong SHA-256 hash")
            raise build_download_error(url, reason, MANUAL_DOWNLOAD_HINT)


def _fetch_url(url: str, path: Path) -> None:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        chunks = iter(lambda: response.read(2**20), b"")
        file.writelines(track_progress(chunks, "Megabytes", size // 2**20 or None))
        if file.tell() < size:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def download_hub_parquet(repository: str, directory: str) -> list[Path]:
    """Return the train and test files of a Hugging Face dataset. A cached copy needs no network."""
    with lock_cache_entry("hub") as cache_directory:
        return [_download_hub_file(repository, f"{directory}/{name}", cache_directory) for name in HUB_FILES]


def is_hub_parquet_cached(repository: str, directory: str) -> bool:
    cache_directory = get_cache_directory() / "hub"
    return all(_find_cached_file(repository, f"{directory}/{name}", cache_directory) for name in HUB_FILES)


def _find_cached_file(repository: str, name: str, cache_directory: Path) -> Path | None:
    path = try_to_load_from_cache(repository, name, cache_directory, repo_type="dataset")
    return Path(path) if isinstance(path, str) else None


@limit_hub_timeouts()
def _download_hub_file(repository: str, name: str, cache_directory: Path) -> Path:
    if cached_path := _find_cached_file(repository, name, cache_directory):
        with suppress(*READ_ERRORS):
            pq.read_schema(cached_path)
            return cached_path
    log_info(f"{name} of {repository}", topic="Fetching")
    try:
        path = hf_hub_download(
            repository, name, repo_type="dataset", cache_dir=cache_directory, force_download=bool(cached_path)
        )
    except Exception as error:  # the hub client raises its own errors, its transport's and OSError
        url = f"https://huggingface.co/datasets/{repository}"
        raise build_hub_error(url, error, MANUAL_DOWNLOAD_HINT) from error
    return Path(path)
