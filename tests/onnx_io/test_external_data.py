"""External data: where it may be read from, and how weights above the protobuf size limit are written."""

import os
import sys
from contextlib import suppress

import onnx
import pytest
from onnx import numpy_helper

import workbench as wb
from tests.support.onnx_models import (
    MATRIX_INPUTS,
    RANK3_INPUTS,
    make_matmul_model,
    make_two_layer_model,
)
from tests.support.oracle import (
    assert_outputs_close,
    make_onnx_model,
    make_onnx_node,
    make_random_array,
    run_onnxruntime,
)
from workbench.onnx_io.exporter import serialization
from workbench.onnx_io.importer import weights
from workbench.support import memory


def create_symlink_or_skip(link, target):
    """Windows needs a privilege to create symbolic links, and Wine may report success without creating one."""
    with suppress(*([OSError] if sys.platform == "win32" else [])):
        link.symlink_to(target)
    if not link.is_symlink():
        pytest.skip("needs symbolic links")


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.fixture
def one_gibibyte_available(monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 1 << 30)


@pytest.fixture
def external_model_path(tmp_path):
    """A model with external data, in its own directory."""
    (tmp_path / "model").mkdir()
    onnx.save(
        make_two_layer_model(),
        path := tmp_path / "model/m.onnx",
        save_as_external_data=True,
        location="w.bin",
    )
    return path


@pytest.fixture
def small_file_limit(monkeypatch):
    monkeypatch.setattr(serialization, "MAX_FILE_BYTES", 2000)


def test_external_data_is_loaded_and_validated(tmp_path):
    expected = run_onnxruntime(make_matmul_model(), RANK3_INPUTS)
    onnx.save(make_matmul_model(), tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    assert_outputs_close(wb.run(wb.load(tmp_path / "m.onnx"), RANK3_INPUTS), expected)
    (tmp_path / "weights.bin").write_bytes((tmp_path / "weights.bin").read_bytes()[:100])
    with pytest.raises(wb.WorkbenchError, match=r"external data|truncated"):
        wb.load(tmp_path / "m.onnx")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(wb.WorkbenchError, match=r"weights\.bin"):
        wb.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("location_kind", ["parent", "absolute", "link"])
def test_external_data_outside_the_model_directory_is_not_read(external_model_path, location_kind):
    outside_path = (external_model_path.parent / "w.bin").rename(external_model_path.parent.parent / "w.bin")
    proto = onnx.load(external_model_path, load_external_data=False)
    for entry in (
        e for tensor in proto.graph.initializer for e in tensor.external_data if e.key == "location"
    ):
        entry.value = {"parent": "../w.bin", "absolute": str(outside_path), "link": "w.bin"}[location_kind]
    if location_kind == "link":
        create_symlink_or_skip(external_model_path.parent / "w.bin", outside_path)
    external_model_path.write_bytes(proto.SerializeToString())
    with pytest.raises(wb.WorkbenchError, match="outside the model's directory"):
        wb.load(external_model_path)


def test_model_and_data_may_be_symlinks_into_one_directory(external_model_path, tmp_path):
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate(list(external_model_path.parent.iterdir())):
        create_symlink_or_skip(file, file.rename(tmp_path / f"blobs/{index}"))
    assert_outputs_close(
        wb.run(wb.load(external_model_path), MATRIX_INPUTS, "reference"),
        run_onnxruntime(make_two_layer_model(), MATRIX_INPUTS),
    )


def test_external_data_that_is_a_git_lfs_pointer(external_model_path):
    (external_model_path.parent / "w.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(wb.WorkbenchError, match=r"w\.bin.*Git LFS"):
        wb.load(external_model_path)


def test_weights_above_available_memory_are_not_read(one_gibibyte_available, external_model_path):
    proto = onnx.load(external_model_path, load_external_data=False)
    proto.graph.initializer[0].dims[0] = 10**9
    external_model_path.write_bytes(proto.SerializeToString())
    with pytest.raises(wb.WorkbenchError, match="Loading the weights needs"):
        wb.load(external_model_path)


def test_weights_inside_nodes_must_fit_in_one_protobuf(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "MAX_FILE_BYTES", 2000)
    proto = make_onnx_model(
        [make_onnx_node("Constant", [], ["y"], value=numpy_helper.from_array(make_random_array(600)))], {}
    )
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    with pytest.raises(wb.WorkbenchError, match="Make them initializers"):
        wb.load(tmp_path / "m.onnx")


def test_weights_above_the_limit_are_saved_as_external_data(small_file_limit, external_model_path):
    backup = external_model_path.with_name("backup.onnx")
    for seed in (0, 0, 1):
        wb.save(wb.load(make_two_layer_model(seed) if seed else external_model_path), external_model_path)
        onnx.checker.check_model(external_model_path)
        assert_outputs_close(
            run_onnxruntime(external_model_path, MATRIX_INPUTS),
            run_onnxruntime(make_two_layer_model(seed), MATRIX_INPUTS),
            tolerance=0,
        )
        if not seed:
            backup.write_bytes(external_model_path.read_bytes())
    assert len(list(external_model_path.parent.glob("m.onnx.*.data"))) == 2
    assert_outputs_close(
        wb.run(wb.load(backup), MATRIX_INPUTS, "onnxruntime"),
        run_onnxruntime(make_two_layer_model(), MATRIX_INPUTS),
    )


@pytest.mark.parametrize("failing_call", [1, 2])
@pytest.mark.parametrize("seed", [0, 1])
def test_full_disk_during_either_write_keeps_existing_files(
    small_file_limit, tmp_path, monkeypatch, failing_call, seed
):
    wb.save(wb.load(make_two_layer_model()), path := tmp_path / "m.onnx")
    before, calls = read_directory(tmp_path), []

    def fail_fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == failing_call:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(wb.WorkbenchError, match="No space left"):
        wb.save(wb.load(make_two_layer_model(seed)), path)
    assert read_directory(tmp_path) == before
