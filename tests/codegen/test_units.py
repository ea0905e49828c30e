"""A module that LLVM compiles in several units."""

from helpers import assert_exact, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler.codegen import native, units


def test_units_link_to_the_same_results(empty_cache, monkeypatch):
    monkeypatch.setattr(units, "LEAST_OPS", 1)
    monkeypatch.setattr(native, "cores", lambda: 8)
    # The second count of threads reads them from the cache.
    assert_exact(mlp(), {"x": normal(9, 200)}, recipe="e4m3", threads=(1, 2))
    model = lowfp.compile(mlp(), "e4m3")
    parts = units.split(model.compilation.at("lower").module, 100)
    shared = [name for unit in parts for name in unit.shared]
    assert len(parts) > 4 and len(shared) == len(set(shared))
    assert {op.sym_name.data for unit in parts for op in unit.declared} <= {*shared, "sched_yield"}


def test_equal_layers_share_a_kernel_wherever_their_constants_stand():
    graph = lowfp.Graph()
    x = graph.input("x", ["rows", 16])
    for number in range(3):
        x = graph.gelu(x @ graph.weight(f"w{number}", normal(16, 16, seed=number)))
    graph.output("y", x)
    assert lowfp.compile(graph).ir("form-kernels").count("nn.graph named matmul") == 1
