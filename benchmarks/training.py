"""Races an FP8 training step against the same recipe simulated with casts in PyTorch."""

from itertools import pairwise

import numpy as np
import torch
from harness import Contender, race
from rows import Row, table

import lowfp_compiler as lowfp
from lowfp_compiler.runtime.limits import thread_count

CASES = [(64, (64, 256, 128, 10)), (64, (1024, 1024, 1024, 16)), (512, (256, 1024, 256, 16))]


class Delayed:
    """Gives a tensor's FP8 values and their scale, which comes from the last 16 steps."""

    def __init__(self, dtype, margin=1, saturate=True):
        self.dtype, self.margin, self.saturate, self.history = dtype, margin, saturate, []

    def __call__(self, x):
        amax, largest = torch.linalg.vector_norm(x, torch.inf).item(), torch.finfo(self.dtype).max
        scale = (max(self.history or [amax]) * self.margin / largest) or 1.0
        self.history = [*self.history[-15:], amax]
        scaled = x / scale
        return (scaled.clamp_(-largest, largest) if self.saturate else scaled).to(self.dtype).float(), scale


class CastMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, casts):
        (x, x_scale), (w, w_scale) = casts[0](x), casts[1](w)
        ctx.held = x, x_scale, w, w_scale, casts[2]
        return (x @ w).mul_(x_scale * w_scale)

    @staticmethod
    def backward(ctx, gradient):
        x, x_scale, w, w_scale, cast = ctx.held
        g, scale = cast(gradient)
        by_x = (g @ w.T).mul_(scale * w_scale) if ctx.needs_input_grad[0] else None
        return by_x, (x.T @ g).mul_(scale * x_scale), None


def in_pytorch(layers, x, labels):
    parameters = [[torch.tensor(array, requires_grad=True) for array in layer] for layer in layers]
    casts = [(*(Delayed(torch.float8_e4m3fn) for _ in "xw"), Delayed(torch.float8_e5m2, 16, False)) for _ in layers]
    flat = [each for layer in parameters for each in layer]
    optimizer, scaler = torch.optim.AdamW(flat, lr=1e-6, fused=True), torch.amp.GradScaler("cpu")
    x, labels = torch.from_numpy(x), torch.from_numpy(labels)

    def step():
        h = x
        for number, (w, b) in enumerate(parameters):
            h = CastMatmul.apply(h.relu() if number else h, w, casts[number]) + b
        loss = torch.nn.functional.cross_entropy(h, labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(flat, 1.0)
        scaler.step(optimizer)
        scaler.update()
        return np.array([loss.item(), norm.item()])

    return step


def in_lowfp(layers, x, labels, threads):
    graph = lowfp.Graph()
    h = graph.input("x", ["batch", x.shape[1]])
    for number, (w, b) in enumerate(layers):
        h = (graph.relu(h) if number else h) @ graph.weight(f"w{number}", w) + graph.weight(f"b{number}", b)
    graph.output("logits", h)
    trainer = lowfp.Trainer(graph, "cross-entropy", "fp8", lowfp.AdamW(1e-6), clip_norm=1.0, threads=threads)

    def step():
        figures = trainer.step({"x": x, "labels": labels})
        return np.array([figures.loss, figures.gradient_norm])

    return step


def main():
    rows, rng = [], np.random.default_rng(0)
    for batch, widths in CASES:
        layers = [(rng.standard_normal((k, n), "f4") * (2 / k) ** 0.5, np.zeros(n, "f4")) for k, n in pairwise(widths)]
        problem = layers, rng.standard_normal((batch, widths[0]), "f4"), rng.integers(0, widths[-1], batch)
        for threads in sorted({1, thread_count(None)}):
            torch.set_num_threads(threads)
            ours = Contender("lowfp", in_lowfp(*problem, threads), tolerance=1e-3)
            theirs = Contender(f"PyTorch {torch.__version__}", in_pytorch(*problem))
            race([ours, theirs], in_pytorch(*problem)(), threads)
            rows.append(Row(f"{'-'.join(map(str, widths))}, batch {batch}", threads, ours, [theirs], 2))
    print(table(rows))


if __name__ == "__main__":
    main()
