"""The `nn` dialect: a few primitives on tensors, to which every front end decomposes."""

from lowfp_compiler.dialects.nn.base import FINDINGS, LayerOp, TensorOp, ops_of, producer
from lowfp_compiler.dialects.nn.compute import (
    FUNCTION_OPS,
    REDUCTION_LANES,
    ElementwiseOp,
    FunctionOp,
    GradientOp,
    InTrainingOp,
    LookupOp,
    MatmulBaseOp,
    MatmulOp,
    ReduceOp,
    Reduction,
    TopKOp,
    gradient_element,
    is_function,
)
from lowfp_compiler.dialects.nn.control_flow import (
    CarriedOp,
    ControlOp,
    FindSizeOp,
    IfOp,
    IterationOp,
    LoopOp,
    LoopValueOp,
    loops_around,
    outer_values,
)
from lowfp_compiler.dialects.nn.graph import (
    CallOp,
    ConstantOp,
    GraphOp,
    InputOp,
    IotaOp,
    OutputOp,
    RequireOp,
    SizeOp,
    SourceOp,
    WeightOp,
    graph_of,
    graphs,
)
from lowfp_compiler.dialects.nn.layers import (
    AttentionOp,
    CompositeT,
    ConvOp,
    MaskOp,
    OwnStepOp,
    PatchesOp,
    Slide,
    SoftmaxOp,
)
from lowfp_compiler.dialects.nn.lines import LineOp, ScanOp, ScatterOp
from lowfp_compiler.dialects.nn.regions import CompositeOp, RegionOp, YieldOp
from lowfp_compiler.dialects.nn.traits import (
    HasBuffer,
    KernelRoot,
    LinearView,
    PackedView,
    Rearranges,
    Repeats,
    Schedules,
)
from lowfp_compiler.dialects.nn.views import (
    AxisOp,
    BroadcastOp,
    ConcatOp,
    GatherOp,
    PadOp,
    RepeatOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    UpdateOp,
    ViewOp,
    WindowOp,
)
from lowfp_compiler.dialects.syntax import SettingAttr, dialect
from lowfp_compiler.dialects.types import TensorType

NN = dialect("nn", [TensorType, SettingAttr])
