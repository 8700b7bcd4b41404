"""The digest of source files that is part of every cache key."""

import pytest

from workbench.measure import conditions, paired_timing
from workbench.support import cache

compute_digest = cache.compute_source_digest.__wrapped__


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "support" / "cache.py"))
    (tmp_path / "schedule" / "cpu").mkdir(parents=True)
    (tmp_path / "schedule" / "cpu" / "tiling.py").write_bytes(b"rows = 6\n")
    (tmp_path / "empty").mkdir()
    return tmp_path


def test_digest_depends_on_nested_contents_and_paths(package):
    source, digests = package / "schedule" / "cpu" / "tiling.py", [compute_digest("schedule")]
    source.write_bytes(b"rows = 7\n")
    digests.append(compute_digest("schedule"))
    source.rename(package / "schedule" / "tiling.py")
    digests.append(compute_digest("schedule"))
    assert len(set(digests)) == 3
    assert compute_digest("schedule/tiling.py") == digests[-1]


def test_digest_ignores_line_endings_and_bytecode(package):
    expected = compute_digest("schedule")
    (package / "schedule" / "cpu" / "tiling.py").write_bytes(b"rows = 6\r\n")
    (package / "schedule" / "tiling.pyc").write_bytes(b"\xff")
    assert compute_digest("schedule") == expected


@pytest.mark.parametrize("path", ["missing", "missing.py", "empty", "schedule/cpu/*.py"])
def test_path_without_source_files_raises(package, path):
    with pytest.raises(FileNotFoundError, match="matches no Python file"):
        compute_digest("schedule", path)


def test_every_declared_source_path_exists():
    source_lists = (
        conditions._CPU_GENERATOR_SOURCES,
        conditions._GPU_GENERATOR_SOURCES,
        paired_timing._SOURCES,
    )
    assert len({compute_digest(*paths) for paths in source_lists}) == 3
