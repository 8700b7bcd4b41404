"""A failed model download is an error in CI, and a skip elsewhere."""

from unittest import SkipTest
from unittest.mock import Mock

import pytest

from tests.support.downloads import download_model


@pytest.mark.parametrize(("ci", "expected_type"), [("true", OSError), ("", SkipTest)])
def test_failed_download(ci, expected_type, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=OSError("offline")))
    with pytest.raises((OSError, SkipTest), match="offline") as raised:
        download_model("owner/model", "model.onnx")
    assert raised.type is expected_type
