"""Compiles one rank's graph, in step with the other ranks."""

from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.program import Program, module_attribute
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.ranks.agreement import check_place, contracts
from lowfp_compiler.ranks.executable import JointExecutable
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.ranks.threads import ThreadGroup
from lowfp_compiler.runtime.executable import CompiledGraph, Executable
from lowfp_compiler.runtime.keys import key_of


def compilation_for(
    group: RankGroup, program: Program, options: PassOptions, threads: int, expert_memory: int | None = None
) -> Compilation:
    check_place(program, group)
    if group.peers or isinstance(group, ThreadGroup):
        return JointCompilation(group, program, options, threads, expert_memory)
    return Compilation(program, options, threads, expert_memory)


class JointCompilation(Compilation):
    """A compilation in which all ranks build or all load from the cache, since `prepare` may run collectives."""

    def __init__(
        self, group: RankGroup, program: Program, options: PassOptions, threads: int, expert_memory: int | None = None
    ) -> None:
        super().__init__(program, options, threads, expert_memory)
        self._group = group

    def _make_executable(self) -> Executable:
        if isinstance(self._group, ThreadGroup):
            raise LowfpError("interpreted ranks run no compiled code; call interpret, or start ranks with mpiexec")
        with self._group.together():
            # After `shard`, a rank reads only its own share of the weights.
            share = self.at("shard")
            self._group.agree(contracts(share))
            compiled = self._compiled(share)
        return JointExecutable(compiled, self._group, replicas=module_attribute(share.module, "share") is not None)

    def _look_up(self, key: str) -> tuple[str, CompiledGraph | None]:
        # The key covers every rank's key, because a rank's scales depend on the others' weights too.
        key, compiled = super()._look_up(key_of((key, *self._group.gather(key)), ()))
        return key, compiled if all(self._group.gather(compiled is not None)) else None

    def _load(self, compiled: CompiledGraph) -> Executable:
        return JointExecutable(compiled, self._group, replicas=False)
