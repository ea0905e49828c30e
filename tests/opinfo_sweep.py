"""Runs PyTorch's own samples of each op (`op_db`) through lowfp, and compares the results with eager PyTorch's.

    python tests/opinfo_sweep.py sweep.jsonl [OP_PATTERN ...]

Each sample runs as given, and three more times with NaN, infinities, zeros of both signs or 100 among its floats. It is
right, refused (a LowfpError), wrong or raw (any other exception, or a crash). The log has a line for each op and entry
point, and a second run skips those that it holds.
"""

import argparse
import fnmatch
import json
import math
import multiprocessing
import random
import re
import signal
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from opinfo_samples import MORE_OPS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal import common_methods_invocations
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch_helpers import cheap_exports

import lowfp_compiler as lowfp
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.variants import Variants
from lowfp_compiler.frontends.pytorch import operators, translation
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.model.pass_options import options_for
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.sources import open_module
from lowfp_compiler.passes.pipeline import advance
from lowfp_compiler.torch import backend
from lowfp_compiler.torch.tensors import as_tensor

OPS = {op.full_name: op for op in (*common_methods_invocations.op_db, *MORE_OPS)}
ENTRIES = ("module", "backend")
BATCH = 48
SPECIALS = ([math.nan, math.inf, -math.inf, 0.0, -0.0], [math.inf, -math.inf, 0.0, -0.0], [0.0, -0.0, 1, -1, 100, -100])
# These leave their results' elements unspecified, so only shapes and types are compared.
UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")

# Where PyTorch's answer for a special value is an accident of one kernel, and differs between its own.

# C++ leaves NaN and infinities undefined as integers, a rounding error can give an infinity weight in an
# interpolation, and a complex sum multiplies by 1 + 0j. How far one spreads in an FFT depends on its factoring, the
# kernels of `grid_sample` for two axes and for three disagree, and `unique` sorts NaNs into no order.
ONLY_FINITE = "byte char short int long more.interpolate.bi* more.rotated fft.* *stft *grid_sample* unique"
# A kernel may or may not multiply an infinite weight by the zeros of the padding.
FINITE_WEIGHTS = "*.conv?d *.conv_transpose?d"
# The order of the arithmetic decides between an infinity and NaN, as in Welford's mean of [inf, 1].
INFINITY_OR_NAN = "var_mean* std_mean* *group_norm *layer_norm *instance_norm *batch_norm* *.gelu _softmax_backward*"
# Eager PyTorch multiplies an infinity that has no part in the result by zero, and gets NaN.
SPURIOUS_NAN = "*.interpolate.*linear *.interpolate.bicubic *.upsample_bilinear _upsample_*"
# The order of equal elements is unspecified, and from this many elements on eager PyTorch does not keep it.
UNSTABLE_FROM = {"topk": 0, "sort": 1000, "argsort": 1000}

# A refusal that no argument of the op can change.
BY_NAME = re.compile(
    "unsupported ops|complex inputs|random numbers|sparse|in float64|Output(Shape)?Exc|changes its input"
)


def is_among(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


class Case:
    """One sample, as a function of its tensors. `feeds` has its own tensors first, and then their special versions."""

    def __init__(self, op, number, sample):
        self.op, self.number = op.op, number
        self.leaves, self.tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [leaf for leaf in self.leaves if torch.is_tensor(leaf)]
        self.leaves = [torch.Tensor if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        self.is_coarse = any(x.dtype != torch.float32 for x in tensors)
        generator = torch.Generator().manual_seed(number)
        self.feeds, self.expected = [], []
        for specials in (None, *SPECIALS):
            finite = specials and list(filter(math.isfinite, specials))
            first = finite if is_among(op.full_name, ONLY_FINITE) else specials
            others = finite if is_among(op.full_name, FINITE_WEIGHTS) else first
            feed = [_with_specials(x, others if at else first, generator) for at, x in enumerate(tensors)]
            try:
                # The fused attention kernel turns a row of NaN into zeros.
                with _Recorder() as recorder, sdpa_kernel(SDPBackend.MATH):
                    expected = self([_copy(x) for x in feed])
            except Exception:
                if specials is None:
                    raise
                feed, expected = self.feeds[0], self.expected[0]
            if specials is None:
                self.kind = frozenset(recorder.ops), tuple(x.dtype for x in expected)
            self.feeds.append(feed)
            self.expected.append(expected)

    def __call__(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        results = pytree.tree_leaves(self.op(first, *args, **kwargs))
        tensors = [x if torch.is_tensor(x) else torch.scalar_tensor(x) for x in results if x is not None]
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]

    def __str__(self):
        shapes = iter(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in self.feeds[0])
        leaves = [next(shapes) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        return f"sample {self.number} {pytree.tree_unflatten(leaves, self.tree)}"


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        return op(*args, **kwargs or {})


def _copy(x):
    """With the same strides, offset and neighbours in its storage."""
    if x.layout != torch.strided:
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _with_specials(x, specials, generator):
    """A third of a small tensor's elements become special. A large one gets a few, so that some sums stay finite."""
    x = _copy(x)
    if specials and x.is_floating_point() and x.layout == torch.strided:
        flat = x.new_empty(0).set_(x.untyped_storage())
        chosen = torch.rand(len(flat), generator=generator) < min(1 / 2, 16 / max(len(flat), 1))
        picks = (chosen.cumsum(0) + torch.randint(len(specials), (), generator=generator)) % len(specials)
        flat.copy_(torch.where(chosen, torch.tensor(specials, dtype=x.dtype)[picks], flat))
    return x


def cases_of(op, dtype, most=None):
    """In `dtype`, or in int64 for the ops that take no floats. A sample that eager PyTorch refuses is left out."""
    supported = op.supported_dtypes("cpu")
    if dtype == torch.float32 and dtype not in supported:
        dtype = torch.int64
    torch.manual_seed(0)
    samples = list(enumerate(op.sample_inputs("cpu", dtype))) if dtype in supported else []
    cases = []
    for number, sample in random.Random(0).sample(samples, min(most or len(samples), len(samples))):
        try:
            cases.append(Case(op, number, sample))
        except Exception:
            continue
    return cases


class Batch(torch.nn.Module):
    """Many samples in one graph, since an export and a compile each have a large fixed cost."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, feeds):
        return [case(feed) for case, feed in zip(self.cases, feeds, strict=True)]


class Interpreted:
    """Stands for a compiled model, whose bits are the interpreter's, at a fraction of the cost of compiling."""

    def __init__(self, source, recipe=None, threads=None):
        self.variants = Variants(source, self.expanded)
        self.inputs = list(self.variants.ports.values())

    @staticmethod
    def expanded(program):
        return advance(program, options_for(CompileSettings(None), program, 1, {}), "expand-math")

    def run(self, feeds):
        def run(program, arrays):
            outputs = Interpreter(nn.graphs(program.module), program.weights, {}).run(program.main, arrays)
            return {name: np.array(array, order="C") for name, array in outputs.items()}

        return self.variants.call(feeds, run)


def through_module(cases, compile):
    model = compile(open_module(Batch(cases), ([[_copy(x) for x in case.feeds[0]] for case in cases],), None), None, 1)

    def run(feeds):
        given = dict(zip((port.name for port in model.inputs), pytree.tree_leaves(feeds), strict=True))
        outputs = map(as_tensor, model.run(given).values())
        return [[next(outputs) for _ in case.expected[0]] for case in cases]

    return run


class LeftToPyTorch(Exception):
    """Dynamo gave the backend no graph, so the sample says nothing about lowfp."""


def through_backend(cases, compile):
    torch.compiler.reset()
    fast = torch.compile(Batch(cases), backend="lowfp", dynamic=False, options={"threads": 1})

    counted = mock.Mock(wraps=compile)

    def run(feeds):
        with mock.patch.object(backend, "compile", counted):
            results = fast(feeds)
        if not counted.called:
            raise LeftToPyTorch
        return results

    return run


def difference(name, actual, expected, may_tie):
    """What is wrong with a sample's results, or None."""
    if len(actual) != len(expected):
        return f"{len(actual)} results for {len(expected)}"
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"result {number} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        has_ties = may_tie and wanted.dtype == torch.int64 and wanted.numel() >= UNSTABLE_FROM.get(name, math.inf)
        if name in UNINITIALIZED or not wanted.numel() or has_ties:
            continue
        got, wanted = got.to_dense(), wanted.to_dense()
        if wanted.is_floating_point() or wanted.is_complex():
            # Sums cancel, so the error is relative to the largest finite result as well.
            scale = max(wanted.abs().nan_to_num(0, 0, 0).median().item(), 1)
            precision = max(torch.finfo(wanted.dtype).eps * 4, 1e-4)
            same = torch.isclose(got, wanted, rtol=precision, atol=precision / 5 * scale, equal_nan=True)
            same |= (
                ~got.isfinite() & ~wanted.isfinite() & is_among(name, INFINITY_OR_NAN) & (got.isnan() | wanted.isnan())
            )
            same |= wanted.isnan() & is_among(name, SPURIOUS_NAN)
        else:
            same = got == wanted
        if not same.all():
            pairs = list(zip(got[~same].tolist(), wanted[~same].tolist(), strict=True))
            return f"result {number} has {len(pairs)} of {same.numel()} off, as (lowfp, eager): {pairs[:3]}"
    return None


def verdicts(name, cases, entry, compile):
    """Yields (case, verdict, detail). A batch that fails as a whole is split."""
    if not cases:
        return
    try:
        run = entry(cases, compile)
        results = [run([[_copy(x) for x in case.feeds[turn]] for case in cases]) for turn in range(1 + len(SPECIALS))]
    except LeftToPyTorch:
        yield from ((case, "left to PyTorch", None) for case in cases)
        return
    except Exception as error:
        verdict = "refused" if isinstance(error, lowfp.LowfpError) else "raw"
        first, *others = cases
        if not others:
            yield first, verdict, f"{type(error).__name__}: {str(error)[:300]}"
            return
        if BY_NAME.search(str(error)):
            ((_, verdict, detail),) = verdicts(name, [first], entry, compile)
            yield first, verdict, detail
            if verdict == "refused" and BY_NAME.search(detail):
                yield from ((case, verdict, detail) for case in others if case.kind == first.kind)
                others = [case for case in others if case.kind != first.kind]
            cases = others
        size = max(1, math.ceil(len(cases) / 4))
        for start in range(0, len(cases), size):
            yield from verdicts(name, cases[start : start + size], entry, compile)
        return
    for position, case in enumerate(cases):
        problems = [
            difference(name, results[turn][position], case.expected[turn], turn > 0 or case.is_coarse)
            for turn in range(len(results))
        ]
        detail = next(
            (f"{'special: ' * bool(turn)}{problem}" for turn, problem in enumerate(problems) if problem), None
        )
        yield case, "wrong" if detail else "right", detail


def _call(op, *args, **kwargs):
    return op(*args, **kwargs)


def sweep(name, entry, dtype=torch.float32, most=None, interpret=False):
    """The log's line for one op."""
    start, counts, details, seen = time.process_time(), Counter(), {}, set()

    def noted(node):
        seen.add(node.target.name() if isinstance(node.target, torch._ops.OpOverload) else "")
        return operators.is_translated(node)

    with (
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        mock.patch.object(translation, "is_translated", noted),
        # Dynamo cannot trace the seeding that some ops are wrapped in.
        mock.patch.object(common_methods_invocations, "wrapper_set_seed", _call),
    ):
        kinds = {}
        for case in cases_of(OPS[name], dtype, most):
            kinds.setdefault(case.kind, []).append(case)
        cases = [case for alike in kinds.values() for case in alike]
        through = through_module if entry == "module" else through_backend
        for first in range(0, len(cases), BATCH):
            batch = cases[first : first + BATCH]
            for case, verdict, detail in verdicts(name, batch, through, Interpreted if interpret else lowfp.compile):
                counts[verdict] += 1
                if detail and len(details.setdefault(verdict, [])) < 4:
                    details[verdict].append(f"{case}: {detail}")
    seconds = round(time.process_time() - start, 1)
    return {
        "op": name,
        "entry": entry,
        "counts": counts,
        "details": details,
        "seconds": seconds,
        "seen": sorted(seen - {""}),
    }


def _with_time_limit(*arguments):
    signal.alarm(600)
    return sweep(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--entry", choices=ENTRIES, help="lowfp.compile or torch.compile; by default both")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--most", type=int, help="a seeded choice of this many samples of each op")
    parser.add_argument("--interpret", action="store_true", help="run the interpreter in place of native code")
    given = parser.parse_intermixed_args()

    lines = list(map(json.loads, given.log.read_text().splitlines())) if given.log.exists() else []
    done = {(line["op"], line["entry"]) for line in lines}
    names = [name for name in OPS if is_among(name, " ".join(given.patterns))]
    entries = [given.entry] if given.entry else ENTRIES
    options = getattr(torch, given.dtype), given.most, given.interpret
    worker = None
    with cheap_exports(), given.log.open("a", buffering=1) as log:
        for job in ((name, entry) for entry in entries for name in names if (name, entry) not in done):
            # A process of its own, so that the sweep outlives a crash.
            worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
            try:
                line = worker.submit(_with_time_limit, *job, *options).result()
            except BrokenProcessPool:
                line = {"op": job[0], "entry": job[1], "counts": {"raw": 1}, "details": {"raw": ["crashed or hung"]}}
                worker = None
            print(json.dumps(line), file=log)
            lines.append(line)
    return report(lines)


def report(lines):
    failures = 0
    for line in lines:
        for verdict in ("wrong", "raw"):
            failures += line["counts"].get(verdict, 0)
            for detail in line["details"].get(verdict, [])[:2]:
                print(f"{verdict}: {line['op']} through the {line['entry']}, {line['counts']}, {detail}")
    for entry in ENTRIES:
        counts = [line["counts"] for line in lines if line["entry"] == entry and line["counts"]]
        right = sum(set(each) == {"right"} for each in counts)
        print(
            f"{entry}: {len(counts)} ops, {right} wholly right; samples: {dict(sum(map(Counter, counts), Counter()))}"
        )
    seen = {name.removeprefix("aten::") for line in lines for name in line.get("seen", ())}
    print("trusted, and met in no sample:", *sorted(operators.TRUSTED - seen))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
