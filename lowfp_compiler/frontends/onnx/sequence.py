"""ONNX's sequences, which exist only at import."""

from dataclasses import dataclass

from lowfp_compiler.ir.control_flow import Ragged, stacked
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.dims import Dim


@dataclass(frozen=True)
class TensorSequence:
    """Runs of elements, each of which is a stack along a first axis, or the ragged results of a loop.

    One that a loop carries `continues` the elements of earlier iterations, which it does not hold.
    """

    runs: tuple[Tensor | Ragged, ...] = ()
    continues: bool = False

    @classmethod
    def of(cls, *elements: Tensor) -> "TensorSequence":
        return cls(tuple(element.unsqueeze(0) for element in elements))

    @property
    def lengths(self) -> list[Dim]:
        return [(run.shapes if isinstance(run, Ragged) else run).shape[0] for run in self.runs]

    @property
    def stacks(self) -> list[Tensor]:
        return list(map(stacked, self.runs))
