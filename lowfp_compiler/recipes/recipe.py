"""Precision recipes: what is quantized and how, and what is asked of each sum."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from lowfp_compiler.errors import LowfpError, choose, positive_number, unknown, whole_number
from lowfp_compiler.formats.accumulators import Accumulator, find_accumulator
from lowfp_compiler.formats.catalog import E8M0, Element, find_element, find_format
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.rounding import Rounding, RoundingMode, rounding_mode
from lowfp_compiler.formats.scaling import BLOCK_FORMATS, SCALE_TYPES, BlockFormat, RuleName, ScaleRule
from lowfp_compiler.formats.wide import BF16, F16, F32, Wide

SCALINGS = ("dynamic", "static", "delayed")
CALIBRATIONS = ("amax", "percentile", "mse", "search")
HALF_FLOATS = {"bf16": BF16, "bfloat16": BF16, "f16": F16, "float16": F16}
ROLES = ("weights", "activations", "gradients")
LOSS_SCALES = ("constant", "dynamic", "adaptive", "overflow-rate")
FIT_KEYS = ("fold_smoothing", "search_scales", "error_feedback")
DEFAULT_PROMOTION = 128
_SCALE_KEYS = ("block", "scale_type", "scale_rule", "scale_target", "amax_floor")


def _check_flags(settings: object, *names: str) -> None:
    for name in names:
        if not isinstance(flag := getattr(settings, name), bool):
            raise LowfpError(f"{name} must be true or false, not {flag!r}")


def block_sizes(block: Any, rank: int) -> tuple[int | None, ...]:
    if not isinstance(block, list | tuple) or len(block) != rank:
        raise LowfpError(f"block needs one entry for each of {rank} axes, not {block!r}")
    return tuple(None if size is None else whole_number("a block size", size, 1) for size in block)


@dataclass(frozen=True)
class Quantizer:
    """How one tensor is quantized. A field left at None takes the format's own default.

    `block` is (K, N) for weights and (rows, K) for activations; None in it spans the whole axis.
    For activations, "weights" gives each row the blocks that the layer's weights have along K.
    The formats `bf16` and `f16` are a plain cast, with no scale.
    `fold_smoothing`, `search_scales` and `error_feedback` fit weights to calibration data; `+fit` sets all three.
    With `adaptive`, each layer's weights get a tapered format that fits them, of as many bits as `format` has.
    With `rotate`, weights and activations are multiplied by a Hadamard matrix, 32 k at a time, before they are rounded.
    """

    format: str | Format
    block: tuple[int | None, int | None] | Literal["weights"] | None = None
    scale_type: str | None = None
    scale_rule: str | None = None
    scale_target: float | None = None
    amax_floor: float = 0.0
    scaling: str = "dynamic"
    scale: float | None = None
    history: int = 16
    margin: float = 1.0
    rounding: str | None = None
    saturate: bool = True
    nan_to_zero: bool = False
    seed: int | None = None
    calibration: str = "amax"
    percentile: float = 99.99
    refresh: int = 1
    fold_smoothing: bool = False
    search_scales: bool = False
    error_feedback: bool = False
    adaptive: bool = False
    rotate: bool = False

    def __post_init__(self) -> None:
        name = str(self.format).strip().lower()
        if name in HALF_FLOATS:
            object.__setattr__(self, "format", HALF_FLOATS[name].name)
            if self.choices:
                raise LowfpError(f"{name} is a plain cast, and takes no {', '.join(self.choices)}")
            return
        object.__setattr__(self, "format", name if name in BLOCK_FORMATS else find_format(self.format).name)
        if self.block is not None and not self.follows_weights:
            object.__setattr__(self, "block", block_sizes(self.block, 2))
        scaling = choose("scaling", self.scaling, SCALINGS)
        if self.scale is not None:
            positive_number("scale", self.scale)
            if scaling == "delayed":
                raise LowfpError("a given scale is static; drop `scale` or the delayed scaling")
        object.__setattr__(self, "calibration", choose("calibration", self.calibration, CALIBRATIONS))
        if self.calibration != "amax" and (self.scale is not None or scaling == "delayed"):
            raise LowfpError("calibration finds a static scale; drop `scale` or the delayed scaling")
        if positive_number("percentile", self.percentile) > 100:
            raise LowfpError(f"percentile must be at most 100, not {self.percentile}")
        object.__setattr__(self, "scaling", scaling if self.scale is None and self.calibration == "amax" else "static")
        if self.scaling != "dynamic" and (self.block not in (None, (None, None)) or self.block_format):
            raise LowfpError(f"{self.scaling} scaling has one scale for the tensor; drop the block")
        _check_flags(self, "saturate", "nan_to_zero", *FIT_KEYS, "adaptive", "rotate")
        positive_number("margin", self.margin)
        if self.scale_target is not None:
            positive_number("scale_target", self.scale_target)
        if self.amax_floor != 0:
            positive_number("amax_floor", self.amax_floor)
        whole_number("history", self.history, 1, 2**16)
        if whole_number("refresh", self.refresh, 1) > 1 and self.scaling != "delayed":
            raise LowfpError("refresh is for delayed scaling")
        if self.seed is not None:
            whole_number("seed", self.seed, 0, 2**64 - 1)
        self._check_scale_rule()
        self.rule.check(self.scale_element)
        self.round.check(self.element, F32)
        if self.is_fitted and (self.scaling != "dynamic" or self.is_stochastic):
            raise LowfpError(
                "fitting chooses the scales and the codes; drop the fixed scale or the stochastic rounding"
            )
        is_plain = self.scaling == "dynamic" and self.rule.name == "amax" and not self.block_format
        if self.adaptive and not (is_plain and self.scale_target is None and self.element.bits > 2):
            raise LowfpError(
                "`adaptive` chooses the format and its scale target, so it takes a plain format of 3 to 8 bits, with "
                "dynamic amax scales and no scale_target"
            )
        spelled = {
            "rounding": str(self.round.mode),
            "scale_rule": str(self.rule.name),
            "scale_type": self.scale_element.name,
        }
        for key in [key for key in spelled if getattr(self, key) is not None]:
            object.__setattr__(self, key, spelled[key])

    def _check_scale_rule(self) -> None:
        if self.block_format and self.block_format.has_levels:
            if fixed := [key for key in _SCALE_KEYS if key in self.choices]:
                raise LowfpError(f"{self.format} defines its own blocks and scales; drop its {fixed[0]}")
        elif self.rule.name == RuleName.HIF4:
            raise LowfpError("the scale rule 'hif4' is only for the format hif4")
        elif self.rule.name == RuleName.SIGNED and (
            self.element.lowest >= 0 or self.has_global_scale or self.scaling != "dynamic"
        ):
            raise LowfpError("the scale rule 'signed' takes a signed format, with dynamic scales and no global one")

    @property
    def choices(self) -> dict[str, Any]:
        """The settings, beyond the format, that are not at their defaults."""
        return {f.name: value for f in fields(self)[1:] if (value := getattr(self, f.name)) != f.default}

    @property
    def is_fitted(self) -> bool:
        """Whether it asks for any step of `+fit`."""
        return self.fold_smoothing or self.search_scales or self.error_feedback

    @property
    def is_measured_range(self) -> bool:
        """Whether it rounds alike in every call, with one scale that the values' own statistics give."""
        is_calibrated = self.scaling == "static" and self.scale is None and self.calibration != "search"
        return is_calibrated and not self.is_stochastic

    def as_static(self) -> "Quantizer":
        """Makes a dynamic scale static, for calibration to set, unless the quantizer has blocks or is a half float."""
        has_blocks = self.block not in (None, (None, None)) or self.block_format or self.half
        return self if has_blocks or self.scaling != "dynamic" else replace(self, scaling="static")

    def fitted(self, is_fitted: bool = True) -> "Quantizer":
        """The same quantizer, with all the steps of fitting or with none."""
        return replace(self, fold_smoothing=is_fitted, search_scales=is_fitted, error_feedback=is_fitted)

    @property
    def follows_weights(self) -> bool:
        """Whether these activations take their blocks from the layer's weights."""
        return isinstance(self.block, str) and self.block == "weights"

    @property
    def half(self) -> Wide | None:
        """The 16-bit type, if this is a plain cast."""
        return HALF_FLOATS.get(str(self.format))

    @property
    def is_unsigned_integer(self) -> bool:
        """Whether its format needs zero points for negative values."""
        return not (self.half or self.block_format) and isinstance(self.element, IntFormat) and self.element.lowest == 0

    @property
    def top_code(self) -> float:
        """For an unsigned format, the code that the top of the values' range is scaled to."""
        return min(self.rule.target, self.element.largest)

    @property
    def is_stochastic(self) -> bool:
        """Whether it rounds at random."""
        return not self.half and self.round.mode == RoundingMode.STOCHASTIC

    @property
    def block_format(self) -> BlockFormat | None:
        """The format with blocks of its own, such as mxfp4, hif4 or q4_k, that `format` names, if it does."""
        return BLOCK_FORMATS.get(str(self.format))

    @property
    def element(self) -> Format:
        """The format of one code."""
        return self.block_format.element if self.block_format else find_format(self.format)

    @property
    def has_global_scale(self) -> bool:
        """Whether one scale stands above those of the blocks."""
        return self.block_format is not None and self.block_format.has_global_scale

    @property
    def scale_element(self) -> Element:
        """The type that scales are stored in."""
        if self.scale_type is None:
            return self.block_format.scale_type if self.block_format else F32
        element = find_element(self.scale_type)
        if element not in SCALE_TYPES:
            raise unknown("scale type", self.scale_type, map(str, SCALE_TYPES))
        return element

    @property
    def rule(self) -> ScaleRule:
        """How it derives a scale, with the format's defaults filled in."""
        own = "mx" if self.scale_element == E8M0 else self.block_format and self.block_format.rule
        name, element = RuleName(choose("scale rule", self.scale_rule or own or "amax", RuleName)), self.element
        target = max(element.scale_target, -element.lowest) if name == RuleName.SIGNED and not element.tiers else None
        return ScaleRule(name, float(self.scale_target or target or element.scale_target), float(self.amax_floor))

    @property
    def round(self) -> Rounding:
        """Its rounding, with the format's defaults filled in."""
        name = self.block_format.rounding if self.block_format and self.rounding is None else self.rounding
        return Rounding(rounding_mode(name, self.element), self.saturate, self.nan_to_zero)

    def block_for(self, summed_axis: Literal[0, 1]) -> tuple[int | None, int | None]:
        """The block of a matrix. By default each channel or row has its own scales."""
        if self.scaling != "dynamic":
            return None, None
        assert not isinstance(self.block, str), "only a layer knows its weights' blocks"
        along_k = self.block_format.block if self.block_format else None
        return self.block or ((along_k, 1) if summed_axis == 0 else (1, along_k))


@dataclass(frozen=True)
class Summation:
    """What a recipe asks of a matmul's sum. `select-accumulator` decides what is left open.

    `max_error` bounds the error relative to the sum of the products' magnitudes.
    """

    accumulator: str | None = None
    promote_every: int | Literal["auto"] | None = "auto"
    exact: bool = False
    max_error: float | None = None

    def __post_init__(self) -> None:
        if self.accumulator is not None:
            object.__setattr__(self, "accumulator", find_accumulator(self.accumulator))
        if self.promote_every not in ("auto", None):
            object.__setattr__(self, "promote_every", whole_number("promote_every", self.promote_every, 1))
        if self.max_error is not None:
            positive_number("max_error", self.max_error)
        _check_flags(self, "exact")

    @property
    def takes_bare_elements(self) -> bool:
        """A KV cache, with a scale at every k, cannot enter such a sum."""
        return isinstance(self.accumulator, Accumulator) and self.accumulator.takes_bare_elements


@dataclass(frozen=True)
class Precision:
    """The choices for one layer. None leaves a tensor in the type it has.

    `smoothing` is SmoothQuant's alpha: how much of the activations' spread among channels moves into the weights.
    `compress_zeros` stores the 8-bit weights of a pruned layer as a bitmap and the codes that are not zero.
    `round_results` also rounds what the layer gives, and residual sums, with the static scales of `activations`.
    """

    weights: Quantizer | None = None
    activations: Quantizer | None = None
    summation: Summation = field(default_factory=Summation)
    smoothing: float | None = field(default=None, kw_only=True)
    gradients: Quantizer | None = field(default=None, kw_only=True)
    compress_zeros: bool = field(default=False, kw_only=True)
    round_results: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _check_flags(self, "compress_zeros", "round_results")
        if self.smoothing is not None and positive_number("smoothing", self.smoothing) > 1:
            raise LowfpError(f"smoothing must be at most 1, not {self.smoothing}")
        for name in ROLES:
            if isinstance(value := getattr(self, name), str | Format):
                object.__setattr__(self, name, Quantizer(value))
            elif not isinstance(value, Quantizer | None):
                raise LowfpError(f"{name} must be a format, a Quantizer or None, not {value!r}")
        if any(quantizer and quantizer.follows_weights for quantizer in (self.weights, self.gradients)):
            raise LowfpError("only activations can take block = 'weights'")
        if any(how and (how.is_fitted or how.adaptive or how.rotate) for how in (self.activations, self.gradients)):
            raise LowfpError(f"only weights can take {', '.join(FIT_KEYS)}, adaptive or rotate")
        if self.round_results and self.activations and not self.activations.is_measured_range:
            raise LowfpError(
                "round_results takes activations whose static scales are calibrated by amax, percentile or mse, "
                "and that do not round at random"
            )
        if not isinstance(self.summation, Summation):
            raise LowfpError(f"summation must be a Summation, not {self.summation!r}")

    @property
    def choices(self) -> dict[str, Any]:
        """The fields that concern one layer, without those that a recipe or an override adds."""
        return {each.name: getattr(self, each.name) for each in fields(Precision)}


@dataclass(frozen=True, kw_only=True)
class Override(Precision):
    """Replaces the recipe's choices for the layers whose name, or whose weight's name, fits `match`."""

    match: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.match, str) and self.match):
            raise LowfpError(f'match must be a name pattern, such as "*attention*", not {self.match!r}')

    def fits(self, names: Sequence[str]) -> bool:
        """Whether the pattern fits any of a layer's names."""
        return any(name == self.match or fnmatchcase(name, self.match) for name in names)


@dataclass(frozen=True)
class Training:
    """`master` is the type that weights are kept in. `first_gradient` is a format for where the backward pass begins.

    The initial loss scale and the window, in steps, are by default the policy's own.
    """

    master: str = "f32"
    first_gradient: str | None = None
    loss_scale: str = "constant"
    initial_loss_scale: float | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        masters = {"f32": F32, "float32": F32} | HALF_FLOATS
        object.__setattr__(self, "master", masters[choose("master type", self.master, masters)].name)
        object.__setattr__(self, "loss_scale", choose("loss scale policy", self.loss_scale, LOSS_SCALES))
        if self.first_gradient is not None:
            object.__setattr__(self, "first_gradient", Quantizer(self.first_gradient).format)
        if self.initial_loss_scale is not None:
            scale = positive_number("initial_loss_scale", self.initial_loss_scale)
            object.__setattr__(self, "initial_loss_scale", scale)
        if self.window is not None:
            object.__setattr__(self, "window", whole_number("window", self.window, 1))


@dataclass(frozen=True)
class Recipe(Precision):
    """Says how a model's matmuls are quantized and summed. `weights` and `activations` are formats or `Quantizer`s.

        Recipe("e4m3", layers=[Override("int8", match="*attention*")])

    Of the `layers` that fit, the last one wins. `kv_cache` is a format for a language model's cache. `embeddings` has
    the choices for its embedding table and head, which otherwise stay wide. `attention` is `bf16` or a signed format,
    in which attention's two matmuls run and a language model keeps its cache.
    """

    layers: tuple[Override, ...] = ()
    kv_cache: str | Format | None = None
    training: Training = field(default_factory=Training)
    embeddings: Precision | None = field(default=None, kw_only=True)
    attention: str | Format | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.layers, list | tuple) or not all(isinstance(o, Override) for o in self.layers):
            raise LowfpError(f"layers must be a sequence of Override, not {self.layers!r}")
        if not isinstance(self.training, Training):
            raise LowfpError(f"training must be a Training, not {self.training!r}")
        if isinstance(embeddings := self.embeddings, Precision):
            if isinstance(embeddings, Recipe) and embeddings.whole_model_keys:
                keys = " and ".join(embeddings.whole_model_keys)
                raise LowfpError(f"embeddings has the choices for one layer; move its {keys} to the top")
            object.__setattr__(self, "embeddings", Precision(**embeddings.choices))
        elif embeddings is not None:
            raise LowfpError(f"embeddings must be a Recipe or None, not {embeddings!r}")
        object.__setattr__(self, "layers", tuple(self.layers))
        if self.kv_cache is not None:
            object.__setattr__(self, "kv_cache", find_format(self.kv_cache).name)
        if self.attention is not None:
            how = Quantizer(self.attention)
            if how.half is F16 or (not how.half and (how.block_format or how.element.lowest >= 0)):
                raise LowfpError(f"attention is bf16 or a signed format, such as int8 or e4m3; not {how.format}")
            if self.kv_cache not in (None, how.format):
                raise LowfpError(f"attention keeps the cache in {how.format}, so drop kv_cache = {self.kv_cache!r}")
            object.__setattr__(self, "attention", how.format)
            object.__setattr__(self, "kv_cache", None)

    @property
    def whole_model_keys(self) -> list[str]:
        """Those that it sets beyond the choices for one layer."""
        return [key for key in ("layers", "kv_cache", "attention") if getattr(self, key)]

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """Its own choices, and those of its layers and embeddings."""
        return self, *self.layers, *([self.embeddings] if self.embeddings else [])

    @property
    def is_fitted(self) -> bool:
        """Whether any weights ask for a step of `+fit`."""
        return any(each.weights and each.weights.is_fitted for each in self.precisions)

    @property
    def is_adaptive(self) -> bool:
        """Whether any weights ask for a fitted taper."""
        return any(each.weights and each.weights.adaptive for each in self.precisions)

    @property
    def needs_data(self) -> bool:
        """Whether it asks for something that only calibration gives."""
        quantizers = [how for each in self.precisions for how in (each.weights, each.activations) if how]
        is_static = any(how.scaling == "static" and how.scale is None for how in quantizers)
        return is_static or self.is_fitted or any(each.smoothing for each in self.precisions)

    def override_for(self, names: Sequence[str]) -> Override | None:
        """The last of `layers` that fits any of these names."""
        return next((layer for layer in reversed(self.layers) if layer.fits(names)), None)
