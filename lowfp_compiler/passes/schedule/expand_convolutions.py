"""`expand-convolutions`: makes each convolution's patches views of its input, which its kernel reads in place."""

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import dissolve, replace, tidy
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec


class ExpandConvolutions(CompilerPass):
    """Convolutions that slide alike over one input then share its windows, and their rounding.

    A rounding that treats all elements alike moves to the input, where it is done once and not once for each tap.
    """

    name = "expand-convolutions"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.QUANTIZED_OPS))
    illegal_after = (legality.CONVOLUTIONS,)

    def transform(self, program: Program) -> None:
        if convolutions := program.main.all(nn.ConvOp):
            for patches in program.main.all(nn.PatchesOp):
                _round_input(Builder(program.main), patches)
            dissolve(convolutions)
            tidy(program.main)


def _round_input(builder: Builder, patches: nn.PatchesOp) -> None:
    chain: list[nn.TensorOp] = [patches]
    while (user := _uniform_user(chain[-1])) is not None:
        chain.append(user)
    if len(chain) == 1:
        return
    slides = patches.inside(nn.ConvOp).window_slides
    # A NaN that no window reads must not fail the call.
    if any(op.can_fail for op in chain) and not all(map(_reads_all, slides, patches.source.shape[1:])):
        return
    builder.anchor, builder.layer_name = chain[-1], patches.at
    operands = builder.operands(patches)
    for op in chain[1:]:
        scalars = [each.reshape() for each in builder.operands(op)[1:]]
        operands = [builder.like(op, x, *scalars, spec=Spec(x.shape, op.spec.element)) for x in operands]
    replace(chain[-1], builder.like(patches, *operands, spec=chain[-1].spec).value)


def _uniform_user(op: nn.TensorOp) -> nn.ElementwiseOp | None:
    """The one op that uses this one, if it is the same function of each element."""
    user = op.result.get_user_of_unique_use()
    if not isinstance(user, nn.ElementwiseOp) or user.parent is not op.parent or user.operands[0] is not op.result:
        return None
    draws = isinstance(user, lowfp.EncodeOp) and user.key is not None
    return user if not draws and all(spec.size == 1 for spec in user.operand_specs[1:]) else None


def _reads_all(slide: nn.Slide, length: Dim) -> bool:
    places = slide.places(length)
    has_no_gaps = (
        slide.size >= slide.step if slide.dilation == 1 else slide.step == 1 and dims.at_least(places, slide.dilation)
    )
    return has_no_gaps and dims.at_least(slide.before, 0) and dims.at_least(slide.extent(places), slide.before + length)
