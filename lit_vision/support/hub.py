"""Timeouts and error messages for downloads from the Hugging Face Hub."""

from collections.abc import Generator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError

from lit_vision.support.errors import InputError, build_download_error

MAX_TIMEOUT_SECONDS = 24 * 60 * 60
ACCESS_DENIED_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


@contextmanager
def limit_hub_timeouts() -> Generator[None]:
    """Clamp HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT to `MAX_TIMEOUT_SECONDS` within the context.

    The HTTP transport passes them to `poll`, which raises OverflowError above 2**31 ms (25 days).
    huggingface_hub reads both variables at import, and they override its functions' timeout arguments.
    """
    etag_timeout = constants.HF_HUB_ETAG_TIMEOUT
    download_timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(etag_timeout, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(download_timeout, MAX_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = etag_timeout
        constants.HF_HUB_DOWNLOAD_TIMEOUT = download_timeout


def build_hub_error(resource: str, error: Exception, copy_hint: str) -> InputError:
    """Describe a failed download of `resource`. `copy_hint` completes the sentence "..., or copy"."""
    if constants.HF_HUB_OFFLINE:
        return InputError(
            f"could not download {resource}: HF_HUB_OFFLINE is set, and the cache has no copy\n"
            f"Unset HF_HUB_OFFLINE, or copy {copy_hint}"
        )
    # huggingface_hub wraps some HTTP errors, such as a plain 403, in an error about the connection.
    http_error = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if not isinstance(http_error, HfHubHTTPError):
        return build_download_error(resource, error, copy_hint)
    status_code = http_error.response.status_code
    if status_code not in ACCESS_DENIED_STATUSES:
        return build_download_error(resource, error, copy_hint)
    return InputError(
        f"could not download {resource}: HTTP {status_code} for {http_error.response.url}; "
        "the repository is gated or private, or the access token is invalid\n"
        "Request access on the repository's page and run `hf auth login` (or set HF_TOKEN), "
        f"or copy {copy_hint}"
    )
