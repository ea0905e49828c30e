"""Seeded PyTorch models of many kinds, after the published architectures whose names they have."""

import torch
from torch import nn
from torch.nn import functional


def conv(inputs, outputs, size=3, stride=1, groups=1, dilation=1, activation=nn.ReLU, axes=2):
    """A convolution with batch norm, and any activation."""
    layer = getattr(nn, f"Conv{axes}d")(inputs, outputs, size, stride, size // 2 * dilation, dilation, groups, False)
    return nn.Sequential(layer, getattr(nn, f"BatchNorm{axes}d")(outputs), activation())


def classifier(channels, axes=2):
    return nn.Sequential(getattr(nn, f"AdaptiveAvgPool{axes}d")(1), nn.Flatten(), nn.Linear(channels, 1000))


class Function(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def residual(*layers, shortcut=None):
    return Function(lambda x, body, skip: body(x) + skip(x), nn.Sequential(*layers), shortcut or nn.Identity())


def branches(*layers):
    return Function(lambda x, *layers: torch.cat([layer(x) for layer in layers], 1), *layers)


def upsample(mode, factor=2):
    return nn.Upsample(scale_factor=factor, mode=mode)


def transformer(width, heads, depth):
    def attend(x, qkv):
        queries, keys, values = qkv(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)

    layers = []
    for _ in range(depth):
        attention = Function(attend, nn.Linear(width, 3 * width))
        layers.append(residual(nn.LayerNorm(width), attention, nn.Linear(width, width)))
        layers.append(
            residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        )
    return nn.Sequential(*layers, nn.LayerNorm(width))


def tokens():
    return Function(lambda x: x.flatten(2).transpose(1, 2))


def on_tokens(layer):
    return Function(lambda x, layer: layer(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape), layer)


def channels_last(*layers):
    return Function(lambda x, body: body(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Sequential(*layers))


def vit_small():
    return nn.Sequential(nn.Conv2d(3, 384, 16, 16), tokens(), transformer(384, 6, 12))


def whisper_tiny():
    front = nn.Conv1d(80, 384, 3, 1, 1), nn.GELU(), nn.Conv1d(384, 384, 3, 2, 1), nn.GELU()
    return nn.Sequential(*front, tokens(), transformer(384, 6, 4))


def _resnet(body, widths, stem, axes=2):
    """`body(inputs, outputs, stride)` gives the layers of a block. Each width has two blocks."""
    layers, inputs = list(stem), 64
    for stage, width in enumerate(widths):
        for stride in (2 if stage else 1, 1):
            is_same = (stride, inputs) == (1, width)
            shortcut = None if is_same else conv(inputs, width, 1, stride, activation=nn.Identity, axes=axes)
            layers += residual(*body(inputs, width, stride), shortcut=shortcut), nn.ReLU()
            inputs = width
    return nn.Sequential(*layers, classifier(inputs, axes))


def _image_stem():
    return conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)


def resnet18():
    def body(inputs, width, stride):
        return conv(inputs, width, 3, stride), conv(width, width, activation=nn.Identity)

    return _resnet(body, (64, 128, 256, 512), _image_stem())


def resnext():
    def body(inputs, width, stride):
        inner = width // 2
        return conv(inputs, inner, 1), conv(inner, inner, 3, stride, 32), conv(inner, width, 1, activation=nn.Identity)

    return _resnet(body, (256, 512, 1024, 2048), _image_stem())


def video_resnet():
    def body(inputs, width, stride):
        return conv(inputs, width, 3, stride, axes=3), conv(width, width, activation=nn.Identity, axes=3)

    return _resnet(body, (64, 128, 256), [conv(3, 64, 5, 2, axes=3)], axes=3)


def _inverted(inputs, inner, outputs, size, stride, activation, gate=None):
    """An inverted residual block, which with a `gate` has squeeze and excitation."""
    layers = [conv(inputs, inner, 1, activation=activation)] if inner != inputs else []
    layers.append(conv(inner, inner, size, stride, inner, activation=activation))
    if gate:
        squeezed = nn.AdaptiveAvgPool2d(1), nn.Conv2d(inner, inputs // 4, 1), activation()
        excite = nn.Sequential(*squeezed, nn.Conv2d(inputs // 4, inner, 1), gate())
        layers.append(Function(lambda x, excite: x * excite(x), excite))
    layers.append(conv(inner, outputs, 1, activation=nn.Identity))
    return residual(*layers) if (stride, inputs) == (1, outputs) else nn.Sequential(*layers)


def _mobile(stages, activation, gate=None, stem=32):
    """A stage is its expansion, width, number of blocks, stride and kernel size."""
    layers, inputs = [conv(3, stem, 3, 2, activation=activation)], stem
    for expansion, width, count, stride, size in stages:
        for block in range(count):
            layers.append(_inverted(inputs, inputs * expansion, width, size, 1 if block else stride, activation, gate))
            inputs = width
    return nn.Sequential(*layers, conv(inputs, 1280, 1, activation=activation), classifier(1280))


def mobilenet_v2():
    stages = zip(
        (1, *[6] * 6), (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1), strict=True
    )
    return _mobile([(*stage, 3) for stage in stages], nn.ReLU6)


def mobilenet_v3():
    stages = (
        (1, 16, 1, 1, 3),
        (4, 24, 2, 2, 3),
        (3, 40, 3, 2, 5),
        (3, 80, 4, 2, 3),
        (6, 112, 2, 1, 3),
        (6, 160, 3, 2, 5),
    )
    return _mobile(stages, nn.Hardswish, nn.Hardsigmoid, stem=16)


def efficientnet_b0():
    early = (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)
    return _mobile([*early, (6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)], nn.SiLU, nn.Sigmoid)


def mobilevit():
    layers, inputs = [conv(3, 16, 3, 2, activation=nn.SiLU), _inverted(16, 64, 32, 3, 2, nn.SiLU)], 32
    for width, inner in ((48, 96), (64, 120), (80, 144)):
        local = conv(width, width, activation=nn.SiLU), nn.Conv2d(width, inner, 1)
        mixed = nn.Sequential(*local, on_tokens(transformer(inner, 4, 2)), conv(inner, width, 1, activation=nn.SiLU))
        layers += _inverted(inputs, 4 * inputs, width, 3, 2, nn.SiLU), branches(nn.Identity(), mixed)
        layers.append(conv(2 * width, inputs := width, activation=nn.SiLU))
    return nn.Sequential(*layers, classifier(inputs))


def convnext():
    layers, inputs = [], 3
    for width, count in ((48, 2), (96, 2), (192, 6), (384, 2)):
        step = 4 if inputs == 3 else 2
        layers += nn.Conv2d(inputs, width, step, step), channels_last(nn.LayerNorm(width))
        for _ in range(count):
            mlp = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            layers.append(residual(nn.Conv2d(width, width, 7, 1, 3, groups=width), channels_last(*mlp)))
        inputs = width
    return nn.Sequential(*layers, classifier(inputs))


def shufflenet():
    def unit(x, body):
        kept, changed = x.chunk(2, 1)
        return torch.cat([kept, body(changed)], 1).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    def body(inputs, half, stride):
        depthwise = conv(half, half, 3, stride, half, activation=nn.Identity)
        return nn.Sequential(conv(inputs, half, 1), depthwise, conv(half, half, 1))

    layers, inputs = [conv(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)], 24
    for half, count in ((58, 3), (116, 7), (232, 3)):
        layers.append(branches(body(inputs, half, 2), body(inputs, half, 2)))
        layers += (Function(unit, body(half, half, 1)) for _ in range(count))
        inputs = 2 * half
    return nn.Sequential(*layers, conv(inputs, 1024, 1), classifier(1024))


def densenet():
    layers, width = list(_image_stem()), 64
    for count in (3, 4, 6):
        for _ in range(count):
            grown = nn.BatchNorm2d(width), nn.ReLU(), conv(width, 128, 1), nn.Conv2d(128, 32, 3, 1, 1)
            layers.append(branches(nn.Identity(), nn.Sequential(*grown)))
            width += 32
        layers += nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width := width // 2, 1), nn.AvgPool2d(2)
    return nn.Sequential(*layers, classifier(width))


def _u_shape(widths, down, up, merge):
    """Goes down through `widths`, and up again. Each level's features join those that come back up."""
    width, deeper, *rest = widths
    inner = [_u_shape(widths[1:], down, up, merge)] if rest else []
    return nn.Sequential(
        branches(nn.Identity(), nn.Sequential(down(width, deeper), *inner, up())), merge(width, deeper)
    )


def detector_pyramid():
    def layer(inputs, outputs, size=3, stride=1):
        return conv(inputs, outputs, size, stride, activation=nn.SiLU)

    def down(inputs, width):
        return nn.Sequential(
            layer(inputs, width, 3, 2), residual(layer(width, width // 2, 1), layer(width // 2, width))
        )

    def merge(width, deeper):
        return nn.Sequential(layer(width + deeper, width, 1), layer(width, width))

    pyramid = _u_shape((32, 64, 128), down, lambda: upsample("nearest"), merge)
    return nn.Sequential(layer(3, 16, 3, 2), down(16, 32), pyramid, nn.Conv2d(32, 85, 1))


def unet():
    def layer(inputs, width):
        return nn.Sequential(nn.Conv2d(inputs, width, 3, 1, 1), nn.InstanceNorm2d(width, affine=True), nn.LeakyReLU())

    def block(inputs, width):
        return nn.Sequential(layer(inputs, width), layer(width, width))

    def down(inputs, width):
        return nn.Sequential(nn.MaxPool2d(2), block(inputs, width))

    levels = _u_shape((16, 32, 64, 128), down, lambda: upsample("bilinear"), lambda a, b: block(a + b, a))
    return nn.Sequential(block(3, 16), levels, nn.Conv2d(16, 2, 1))


def dilated_segmenter():
    trunk = [residual(conv(128, 128, dilation=rate), conv(128, 128, dilation=rate)) for rate in (1, 2, 4)]
    pyramid = branches(conv(128, 64, 1), *(conv(128, 64, dilation=rate) for rate in (3, 6, 9)))
    head = conv(256, 128, 1), nn.Conv2d(128, 21, 1), upsample("bilinear", 8)
    return nn.Sequential(conv(3, 32, 3, 2), conv(32, 64, 3, 2), conv(64, 128, 3, 2), *trunk, pyramid, *head)


def diffusion_decoder():
    def layer(width):
        return nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, 1)

    layers = [nn.Conv2d(4, 256, 3, 1, 1), residual(nn.GroupNorm(32, 256), on_tokens(transformer(256, 4, 1)))]
    for width in (256, 128):
        layers += residual(*layer(width), *layer(width)), nn.ConvTranspose2d(width, width // 2, 4, 2, 1)
    return nn.Sequential(*layers, nn.GroupNorm(32, 64), nn.SiLU(), nn.Conv2d(64, 3, 3, 1, 1))


def wav2vec_front():
    layers = [nn.Conv1d(1, 256, 10, 5), nn.GroupNorm(256, 256), nn.GELU()]
    for size in (3, 3, 3, 3, 2, 2):
        layers += nn.Conv1d(256, 256, size, 2), nn.GELU()
    return nn.Sequential(*layers, residual(nn.Conv1d(256, 256, 65, 1, 32, groups=16), nn.GELU()))


def vocoder():
    layers, width = [nn.Conv1d(80, 128, 7, 1, 3)], 128
    for step in (8, 4, 2):
        layers += nn.LeakyReLU(0.1), nn.ConvTranspose1d(width, width := width // 2, 2 * step, step, step // 2)
        layers += (residual(nn.LeakyReLU(0.1), nn.Conv1d(width, width, 7, 1, 3 * rate, rate)) for rate in (1, 3, 5))
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(width, 1, 7, 1, 3), nn.Tanh())


def export(name, x, path):
    """Writes the model of this name as torch's exporter does. Its batch norms get the statistics of inputs like `x`."""
    torch.manual_seed(0)
    module, example = globals()[name](), torch.from_numpy(x)
    for norm in module.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.momentum = None
            # A seeded network whose units are half off is chaotic, and would amplify the error of 8 bits to noise.
            nn.init.constant_(norm.bias, 1.0)
    with torch.no_grad():
        module(torch.randn(2, *example.shape[1:]))
    torch.onnx.export(module.eval(), (example,), path, input_names=["x"], external_data=False, verbose=False)
