"""Packaging faults that an editable install hides: files missing from the wheel, and a stale lock file."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.paths import ROOT

CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def test_wheel_contains_every_source_file(tmp_path):
    expected = set()
    for package, directory in CONFIG["tool"]["setuptools"]["package-dir"].items():
        source = shutil.copytree(
            ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns(".*", "__pycache__")
        )
        prefix = Path(*package.split("."))
        expected |= {(prefix / path.relative_to(source)).as_posix() for path in source.rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_lock_file_pins_every_dependency_within_its_bounds():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins}
    extras = CONFIG["project"]["optional-dependencies"]
    for requirement in map(
        Requirement, [*CONFIG["project"]["dependencies"], *extras["test"], *extras["torch"]]
    ):
        if requirement.name != CONFIG["project"]["name"]:
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier
