"""Reads a graph's intermediate values, by compiling a copy that has them as outputs."""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.snippets import constant_arrays
from lowfp_compiler.formats.wide import Array, Arrays
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values, erase, remove_dead
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.runtime.executable import Executable


def run(executable: Executable, inputs: Arrays, threads: int) -> dict[str, Array]:
    """Calls the executable once, with any state set to zeros."""
    return executable.run(executable.signature.with_state(inputs), threads)


class Probe:
    """A callable that returns `values`, or a `summary` of each that is computed in the graph.

    Values that depend on no input are computed once, into `constants`.
    """

    def __init__(
        self,
        program: Program,
        values: Sequence[SSAValue],
        threads: int,
        summary: Callable[[Tensor], Tensor] = lambda x: x,
        options: PassOptions | None = None,
    ) -> None:
        (copy, twins), self.threads = program.copy_with_twins(), threads
        builder = Builder(copy.main)
        for output in copy.main.all(nn.OutputOp):
            erase(output)
        wanted = {value: summary(builder.tensor(twins[nn.producer(value)].result)) for value in values}
        constant = constant_values(copy.main)
        fixed = {value: tensor.value for value, tensor in wanted.items() if tensor.value in constant}
        self.constants = dict(zip(fixed, constant_arrays(copy, list(fixed.values()), threads), strict=True))
        self._varying = [value for value in wanted if value not in fixed]
        for number, value in enumerate(self._varying):
            builder.output(str(number), wanted[value])
        remove_dead(copy.main)
        self._executable = Compilation(copy, options or PassOptions(), threads).executable

    def __call__(self, inputs: Arrays) -> dict[SSAValue, Array]:
        outputs = run(self._executable, inputs, self.threads).values()
        return self.constants | dict(zip(self._varying, outputs, strict=True))
