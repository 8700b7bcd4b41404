"""Downloads the public models that tests and benchmarks use."""

import os
from pathlib import Path
from unittest import SkipTest

_MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def download_model(repository, filename):
    """Return the local path of `filename` in the Hugging Face `repository`.

    A failed download fails the calling test if the environment variable CI is set, and skips it otherwise."""
    import huggingface_hub
    from huggingface_hub import constants

    # When a connection is slow, the client passes this timeout to epoll, which overflows above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except OSError as error:
        if os.environ.get("CI"):
            raise
        raise SkipTest(f"Cannot download {filename} from {repository}: {error}") from error
