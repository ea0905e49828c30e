"""`expand-convolutions`: makes each convolution's patches views of its input, which its kernel reads in place."""

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import dissolve, replace, tidy
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Part, Spec

# The bytes that an integer dot product takes at once, and the fewest channels for each that may be added.
WORD, CHANNELS_PER_ZERO = 4, 3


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
                _round_input(patches)
            for step in [step for conv in convolutions for step in conv.steps]:
                if isinstance(step, lowfp.ScaledMatmulOp):
                    step.convolves = True
                    _fill_words(step)
            dissolve(convolutions)
            tidy(program.main)


def _round_input(patches: nn.PatchesOp) -> None:
    chain: list[nn.TensorOp] = [patches]
    while (user := _uniform_user(chain[-1])) is not None:
        chain.append(user)
    if len(chain) == 1:
        return
    slides = patches.inside(nn.ConvOp).window_slides
    # A NaN that no window reads must not fail the call.
    if any(op.can_fail for op in chain) and not all(map(_reads_all, slides, patches.source.shape[1:])):
        return
    builder = Builder.at(patches)
    builder.anchor = chain[-1]
    operands = builder.operands(patches)
    for op in chain[1:]:
        scalars = [each.reshape() for each in builder.operands(op)[1:]]
        operands = [builder.like(op, x, *scalars, spec=Spec(x.shape, op.spec.element)) for x in operands]
    replace(chain[-1], builder.like(patches, *operands, spec=chain[-1].spec).value)


def _fill_words(matmul: lowfp.ScaledMatmulOp) -> None:
    """Adds channels of zeros to an exact sum, such as a fourth to an image's three, so that each tap is whole words."""
    if matmul.accumulator is not Accumulator.I32 or matmul.periods:
        return
    builder = Builder.at(matmul)
    left, right = builder.operands(matmul)
    patches = nn.producer(left.op.operands[0] if isinstance(left.op, lowfp.AssembleOp) else left.value)
    if not isinstance(patches, nn.PatchesOp) or right.rank != 2 or matmul.block_depth(0) or matmul.block_depth(1):
        return
    (x, fill), (depth, columns) = builder.operands(patches), right.shape
    channels = x.shape[-1]
    extra = -channels % WORD if isinstance(channels, int) and depth != channels else 0
    if not extra or not dims.at_least(channels, CHANNELS_PER_ZERO * extra):
        return
    padded = x.pad(-1, 0, extra, fill)
    windows = builder.like(patches, padded, fill, spec=patches.inside(nn.ConvOp).patches_of(padded.spec))
    by_tap = right.parts().codes.reshape(depth // channels, channels, columns).pad(1, 0, extra)
    for side, (operand, codes) in enumerate(((left, windows), (right, by_tap.reshape(windows.shape[-1], columns)))):
        matmul.operands[side] = operand.with_parts(operand.parts() | {Part.CODES: codes}).value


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
