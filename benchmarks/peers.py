"""Contenders that run an ONNX model. A peer keeps its defaults, but for the thread count, unless its name says so."""

import numpy as np
import onnxruntime
from harness import Contender

import lowfp_compiler as lowfp

RECIPES = {"e4m3+act, bf16-dot": lowfp.Recipe("e4m3", "e4m3", lowfp.Summation("bf16-dot"))}


def _content(model):
    return str(model) if not hasattr(model, "SerializeToString") else model.SerializeToString()


def ours(model, feeds, recipe, threads, *, target=None, tolerance=0.2):
    """The contender, and the compiled model that it runs."""
    compiled = lowfp.compile(model, RECIPES.get(recipe, recipe), threads, target)
    contender = Contender(recipe or "lowfp", lambda: next(iter(compiled.run(feeds).values())), tolerance)
    return contender, compiled


def onnx_runtime(model, feeds, threads, name="onnxruntime", tolerance=1e-4):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(_content(model), options)
    return Contender(name, lambda: session.run(None, feeds)[0], tolerance)


def open_vino(model, feeds, threads, name="OpenVINO", tolerance=0.05):
    """At its defaults, OpenVINO computes in bfloat16 where the CPU can."""
    return Contender(name, _open_vino_call(model, feeds, {"INFERENCE_NUM_THREADS": threads}), tolerance)


def open_vino_float32(model, feeds, threads, name="OpenVINO float32", tolerance=1e-4):
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    return Contender(name, _open_vino_call(model, feeds, settings), tolerance)


def _open_vino_call(model, feeds, settings):
    import openvino

    core = openvino.Core()
    graph = core.read_model(_content(model))
    graph.reshape({input_name: list(array.shape) for input_name, array in feeds.items()})
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def iree(mlir, feeds, threads, name, tolerance):
    """Compiled for this CPU and otherwise at its defaults: its options for more optimization gained nothing here."""
    import iree.compiler
    import iree.runtime

    options = ["--iree-llvmcpu-target-cpu=host"]
    code = iree.compiler.compile_file(str(mlir), target_backends=["llvm-cpu"], extra_args=options)
    # The driver for several threads reads this once in a process.
    iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    driver = iree.runtime.get_driver("local-task" if threads > 1 else "local-sync")
    context = iree.runtime.SystemContext(config=iree.runtime.Config(device=driver.create_default_device()))
    context.add_vm_module(module := iree.runtime.VmModule.copy_buffer(context.instance, code))
    main = context.modules.module[next(name for name in module.function_names if "$async" not in name)]
    return Contender(name, lambda: main(*feeds.values()).to_host(), tolerance)


def numpy_layouts(x, weights):
    by_column = np.ascontiguousarray(weights.T)
    return [Contender("NumPy", lambda: x @ weights), Contender("NumPy (transposed)", lambda: x @ by_column.T)]
