"""The baseline runtimes. Each is fully optimized, computes in float32 and reuses its output arrays."""

from functools import partial

import numpy as np


def prepare_onnxruntime(path, threads, inputs):
    """Return a callable that runs the model at `path` on `inputs`, and the output arrays that it writes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Its threads spin during a run as usual, but stop before another runtime is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    outputs = dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return partial(session.run_with_iobinding, binding), outputs


def prepare_openvino(path, threads, inputs):
    """Like `prepare_onnxruntime`, for OpenVINO."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # it would pin this thread too, and so the other runtimes
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    for name, array in inputs.items():
        np.copyto(request.get_tensor(name).data, array)
    call = partial(request.infer, share_outputs=True)
    call()
    return call, {
        port.get_any_name(): request.get_output_tensor(n).data for n, port in enumerate(model.outputs)
    }
