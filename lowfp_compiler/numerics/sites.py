"""Finds the layers that a recipe applies to, and its sites: the operands of those layers that it quantizes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.errors import unknown_pattern
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.wide import F32, Wide
from lowfp_compiler.ir.attention import raise_attention
from lowfp_compiler.ir.rewriting import backward_slice, constant_values
from lowfp_compiler.ir.subgraph import Use
from lowfp_compiler.recipes.recipe import Precision, Quantizer, Recipe, Summation
from lowfp_compiler.shapes.spec import BlockShape

# Every depthwise convolution has this name too, so that one pattern covers them all.
DEPTHWISE = "depthwise"


@dataclass(frozen=True)
class Site:
    """An operand that a recipe quantizes. `summed_axis` is -1 or -2."""

    op: nn.LayerOp
    operand: int
    summed_axis: int
    quantizer: Quantizer
    is_weight: bool

    def finding(self, name: str) -> Any:
        return self.op.finding(name, self.operand)

    @property
    def needs_calibration(self) -> bool:
        how = self.quantizer
        return how.scaling == "static" and how.scale is None and not (self.is_weight and how.calibration == "amax")

    @property
    def has_outside_amax(self) -> bool:
        """Whether its one scale comes from calibration or from earlier calls."""
        return self.needs_calibration or self.quantizer.scaling == "delayed"

    @property
    def use(self) -> Use:
        return self.op, self.operand

    @property
    def value(self) -> SSAValue:
        return self.op.operands[self.operand]

    @property
    def block(self) -> BlockShape:
        block = self.quantizer.block_for(0 if self.is_weight else 1)
        along_k, across = block if self.is_weight else block[::-1]
        # Experts are layers of their own, so they share no scale.
        is_stack = self.operand == 1 and isinstance(self.op, nn.MatmulOp) and self.op.routed
        is_apart = across or (is_stack and self.quantizer.scale is None and not self.has_outside_amax)
        batch = (1 if is_apart else None,) * (self.op.operand_specs[self.operand].rank - 2)
        return (*batch, across, along_k) if self.summed_axis == -1 else (*batch, along_k, across)


def is_quantized(value: SSAValue) -> bool:
    """Whether the graph itself already rounds this value to a narrow format."""
    op = nn.producer(value, behind=_keeps_values)
    if isinstance(op, nn.ConcatOp):
        return all(map(is_quantized, op.operands))
    return isinstance(op, lowfp.DequantizeOp | lowfp.DecodeOp)


def _keeps_values(op: nn.TensorOp) -> bool:
    return (isinstance(op, nn.ViewOp) and not isinstance(op, nn.ConcatOp)) or nn.is_function(op, "cast", "copy")


def is_depthwise(op: nn.TensorOp) -> bool:
    """Whether it is the matmul of a convolution that has a group for each channel."""
    conv = op.parent_op()
    return isinstance(conv, nn.ConvOp) and 1 < conv.groups == conv.spec.shape[-1] == conv.input_channels


def weight_names(op: nn.TensorOp, constant: set[SSAValue]) -> list[str]:
    sources = [source for operand in op.operands[:2] if operand in constant for source in backward_slice(operand)]
    return [
        s.named for s in sources if isinstance(s, nn.InputOp) or (isinstance(s, nn.WeightOp) and s.made_by != "smooth")
    ]


def _weight_values(graph: nn.GraphOp) -> set[SSAValue]:
    return constant_values(graph, [op.result for op in graph.all(nn.InputOp) if op.trained])


def backward_matmuls(graph: nn.GraphOp, layers: Iterable[nn.TensorOp]) -> dict[nn.MatmulOp, nn.MatmulOp]:
    """The matmuls that compute the gradients of these layers, each with the one that it came from."""
    forward = {op.product: op for op in layers if isinstance(op, nn.MatmulOp) and op.product is not None}
    return {
        op: forward[op.product] for op in graph.all(nn.MatmulOp) if op.gradient_of is not None and op.product in forward
    }


def narrow_attentions(graph: nn.GraphOp, recipe: Recipe) -> list[nn.AttentionOp]:
    """Those that the recipe's `attention` applies to: no pattern names their matmuls, nor are those quantized."""

    def is_open(attention: nn.AttentionOp) -> bool:
        matmuls = [step for step in attention.steps if isinstance(step, nn.MatmulOp)]
        if len(matmuls) != 2 or any(op.spec.element is not F32 or recipe.override_for([op.at]) for op in matmuls):
            return False
        return attention.causal or not any(is_quantized(x) for op in matmuls for x in op.operands)

    return list(filter(is_open, graph.all(nn.AttentionOp))) if recipe.attention else []


def narrows_attention(graph: nn.GraphOp, recipe: Recipe) -> bool:
    """Whether there will be any `narrow_attentions`, for a graph whose attention may still be spelled out."""
    if recipe.attention:
        raise_attention(graph := graph.clone())
    return bool(narrow_attentions(graph, recipe))


def precisions(graph: nn.GraphOp, recipe: Recipe) -> dict[nn.TensorOp, Precision]:
    """The matmuls and embedding tables that the recipe applies to.

    Attention's own matmuls, embedding tables, routers, depthwise convolutions and a language model's head count only
    if a pattern names them. The recipe's `embeddings` also cover a head and its table.
    """
    constant = _weight_values(graph)
    tables = [op for op in graph.all(nn.GatherOp) if _is_table(op, constant)]
    matmuls = [op for op in graph.all(nn.MatmulOp) if op.spec.element is F32 and op.gradient_of is None]
    narrow = {step for attention in narrow_attentions(graph, recipe) for step in attention.steps}
    matmuls = [op for op in matmuls if op not in narrow]
    looked_up = [table for table in tables if table.operands[1] not in constant]
    heads = _heads(graph, matmuls, looked_up)
    head_shapes = {head.operand_specs[1].shape[::-1] for head in heads}
    embeddings = {*heads, *(table for table in looked_up if table.source.shape in head_shapes)}

    sensitive = heads | routers(matmuls)

    found: dict[nn.TensorOp, Precision] = {}
    all_names: list[str] = []
    for op in (*tables, *matmuls):
        names = [op.at, *weight_names(op, constant)]
        names += [DEPTHWISE] if is_depthwise(op) else []
        all_names += names
        if override := recipe.override_for(names):
            found[op] = override
        elif recipe.embeddings and op in embeddings and not any(map(is_quantized, op.operands)):
            found[op] = recipe.embeddings
        elif isinstance(op, nn.MatmulOp):
            has_weights = any(x in constant or is_quantized(x) for x in op.operands[:2])
            is_open = op not in sensitive or is_quantized(op.operands[1])
            is_open &= not is_depthwise(op) or recipe.round_results or all(map(is_quantized, op.operands[:2]))
            reads_cache = recipe.kv_cache and isinstance(op.parent_op(), nn.AttentionOp)
            is_open &= not (reads_cache and recipe.summation.takes_bare_elements)
            if has_weights and is_open and not _cannot_take_sums(op, recipe.summation, constant):
                found[op] = recipe
    for layer in recipe.layers:
        if not layer.fits(all_names):
            raise unknown_pattern(layer.match, all_names)
    return found


def find_sites(graph: nn.GraphOp, recipe: Recipe) -> list[Site]:
    """In graph order. What the graph has quantized already is left as it is."""
    constant, chosen = _weight_values(graph), precisions(graph, recipe)
    found = []
    for op in filter(chosen.__contains__, graph.all(nn.LayerOp)):
        precision = chosen[op]
        is_table = isinstance(op, nn.GatherOp)
        weight = 0 if is_table or (op.operands[0] in constant and op.operands[1] not in constant) else 1
        for index in (0,) if is_table else (0, 1):
            quantizer = precision.weights if index == weight else precision.activations
            if precision is recipe and index == weight and op.operands[index] not in constant:
                continue
            if quantizer and not is_quantized(op.operands[index]):
                if quantizer.follows_weights:
                    along_k = weights_block(op.operands[weight], -1 - weight, precision.weights)
                    quantizer = replace(quantizer, block=(1, along_k))
                if quantizer.rotate and is_table:
                    quantizer = replace(quantizer, rotate=False)
                if quantizer.adaptive and op.operands[index] not in constant:
                    quantizer = replace(quantizer, adaptive=False)
                elif quantizer.adaptive and (taper := op.finding("taper", index)):
                    target = op.finding("taper_target", index)
                    quantizer = replace(quantizer, format=taper, scale_target=target, adaptive=False)
                if op.finding("amax", index) is not None:
                    quantizer = quantizer.as_static()
                site = Site(op, index, -1 - index, quantizer, index == weight)
                if quantizer.is_fitted and not _can_be_fitted(site, constant):
                    site = replace(site, quantizer=quantizer.fitted(False))
                found.append(site)
    return found + list(_backward_sites(graph, recipe, chosen, found))


def _can_be_fitted(site: Site, constant: set[SSAValue]) -> bool:
    """Fitting takes one matrix of weights at a time, so a batch of them must not share a scale."""
    return site.value in constant and site.op.operand_specs[site.operand].size != 0 and None not in site.block[:-2]


def fitted_names(sites: Sequence[Site]) -> dict[Site, str]:
    """For each fitted site, how the names of the weights that hold its parts begin.

    Sites with the same weights and quantizer share their parts, and so do a table and the head that is tied to it.
    """
    stems: dict[object, str] = {}
    names = {}
    for site in [site for site in sites if site.quantizer.is_fitted]:
        view = nn.producer(site.value)
        tied = (view.operands[0], site.quantizer, site.block[::-1]) if isinstance(view, nn.TransposeOp) else None
        is_tied = tied in stems and any(isinstance(use.operation, nn.GatherOp) for use in view.operands[0].uses)
        key = tied if is_tied else (site.value, site.quantizer, site.block)
        names[site] = stems.setdefault(key, f"fitted {len(stems)}")
    return names


def weights_block(weights: SSAValue, summed_axis: int, how: Quantizer | None) -> int | None:
    """How many weights along K share a scale, as the graph has them or else as `how` will; None if all do."""
    if not is_quantized(weights):
        return how.block_for(0)[0] if how and not how.half else None
    op = nn.producer(weights)
    axis = op.spec.rank + summed_axis
    while isinstance(op, nn.TransposeOp) or nn.is_function(op, "cast"):
        axis = op.order[axis] if isinstance(op, nn.TransposeOp) else axis
        op = nn.producer(op.operands[0])
    if not isinstance(op, lowfp.DequantizeOp):
        return None
    spec = lowfp.quantized(op, op.source).as_summed
    return spec.block[axis] if spec.varies_along(axis) else None


def _backward_sites(
    graph: nn.GraphOp, recipe: Recipe, chosen: dict[nn.TensorOp, Precision], forward_sites: list[Site]
) -> Iterator[Site]:
    """A backward matmul takes a gradient, and one operand of the forward matmul, which it rounds as that did."""
    origins, by_operand = backward_matmuls(graph, chosen), {(site.op, site.operand): site for site in forward_sites}
    later: set[SSAValue] = set()
    if not origins:
        return
    for op in graph.ops:
        is_first = later.isdisjoint(op.operands)
        if op in origins or not is_first:
            later.update(op.results)
        if isinstance(op, nn.MatmulOp) and op in origins and op.gradient_of is not None:
            index, first = op.gradient_of, recipe.training.first_gradient if is_first else None
            if quantizer := Quantizer(first) if first else chosen[origins[op]].gradients:
                yield Site(op, index, -1 - index, quantizer, is_weight=False)
            if site := by_operand.get((origins[op], 1 - index)):
                yield replace(site, op=op)


def _heads(graph: nn.GraphOp, matmuls: list[nn.MatmulOp], embeddings: list[nn.GatherOp]) -> set[nn.MatmulOp]:
    """A language model's output layers, as the front end marked them.

    An ONNX file cannot say. If nothing is marked, a head is a last matmul shaped like a transposed embedding table.
    """
    if any(op.head is not None for op in matmuls):
        return {op for op in matmuls if op.head}
    last = {op for output in graph.data_outputs.values() for op in backward_slice(output, _is_not_matmul)}
    shapes = {table.source.shape[::-1] for table in embeddings}
    return {op for op in matmuls if op in last and op.operand_specs[1].shape in shapes}


def routers(matmuls: list[nn.MatmulOp]) -> set[nn.MatmulOp]:
    """The matmuls that give a score for each expert, from which a routed matmul's indices follow."""
    routings = {(op.operands[2], op.operand_specs[1].shape[0]) for op in matmuls if op.routed}
    sources = [(op, count) for indices, count in routings for op in backward_slice(indices, _is_not_matmul)]
    return {op for op, count in sources if isinstance(op, nn.MatmulOp) and op.spec.shape[-1] == count}


def _cannot_take_sums(op: nn.MatmulOp, summation: Summation, constant: set[SSAValue]) -> bool:
    """Whether the graph has quantized the layer so that its codes cannot be summed as they are.

    Either a scale changes at every k, as onnxruntime's quantizer makes it for a batch of weights. Or a batch of weights
    is sliced out of quantized ones, as in latent attention.
    """
    weights, accumulator = op.operands[1], summation.accumulator
    if not (isinstance(accumulator, Accumulator) and accumulator.sums_codes and is_quantized(weights)):
        return False
    # A model of an adder must not be left out unnoticed, so that is refused later.
    if summation.takes_bare_elements and any(weights_block(op.operands[n], -1 - n, None) == 1 for n in (0, 1)):
        return True
    if op.routed or op.operand_specs[1].rank < 3 or weights not in constant:
        return False
    return any(isinstance(view, nn.SliceOp) for view in backward_slice(weights, lambda x: isinstance(x, nn.ViewOp)))


def _is_not_matmul(op: nn.TensorOp) -> bool:
    return not isinstance(op, nn.MatmulOp)


def _is_table(op: nn.GatherOp, constant: set[SSAValue]) -> bool:
    element = op.source.element
    is_float = isinstance(element, Wide) and element.is_float and element.bits <= 32
    return is_float and op.operands[0] in constant and op.source.rank == 2 and op.axis == 0 and not op.pointwise
