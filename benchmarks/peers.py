"""The other runtimes, each at its best."""

import numpy as np
import onnxruntime
from harness import Contender

import lowfp_compiler as lowfp

# The relative error that each recipe may have on the benchmarks' models.
TOLERANCES = {"e5m2": 0.3, "mxfp4": 0.3, "nvfp4": 0.3}
RECIPES = {"e4m3+act, bf16-dot": lowfp.Recipe("e4m3", "e4m3", lowfp.Summation("bf16-dot"))}


def _content(model):
    return str(model) if not hasattr(model, "SerializeToString") else model.SerializeToString()


def ours(model, feeds, recipe, threads, target=None):
    compiled = lowfp.compile(model, RECIPES.get(recipe, recipe), threads, target)
    contender = Contender(
        f"lowfp {recipe}", lambda: next(iter(compiled.run(feeds).values())), TOLERANCES.get(recipe, 0.2)
    )
    return contender, compiled


def onnx_runtime(model, feeds, threads, name="onnxruntime", tolerance=1e-4):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(_content(model), options)
    return Contender(name, lambda: session.run(None, feeds)[0], tolerance)


def open_vino(model, feeds, threads, name="OpenVINO", tolerance=1e-4):
    import openvino

    core = openvino.Core()
    graph = core.read_model(_content(model))
    graph.reshape({input_name: list(array.shape) for input_name, array in feeds.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(graph, "CPU", settings | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}).create_infer_request()
    return Contender(name, lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0], tolerance)


def numpy_layouts(x, weights):
    by_column = np.ascontiguousarray(weights.T)
    return [Contender("NumPy", lambda: x @ weights), Contender("NumPy (transposed)", lambda: x @ by_column.T)]
