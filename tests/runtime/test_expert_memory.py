"""Experts that stay on disk give the same bits as resident ones, within their memory, or else a clear error."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from experts import CHOSEN, EXPERTS, mixture, reference, rows
from helpers import assert_same_bits, normal, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.errors import byte_count
from lowfp_compiler.runtime import buffers, cache, entry
from lowfp_compiler.runtime.abi import PAGE_BYTES


def opened(expert_memory=None):
    return lowfp.compile(mixture(), "e4m3-block", threads=2, expert_memory=expert_memory)


def test_experts_on_disk(empty_cache):
    stored = opened("50kB")
    resident, (first, _, last) = opened(), stored.compilation.executable.interface.stacks
    assert resident.compilation.from_cache and resident.expert_stats is None
    assert relative_error(resident(**rows(40)), reference(rows(40)["x"])) < 0.06
    assert stored.compilation.executable.weights.nbytes == first.offset < stored.weight_bytes / 10
    assert first.record_bytes % PAGE_BYTES == last.offset % PAGE_BYTES == 0

    least = sum({first.record_bytes, last.record_bytes})
    for limit, model in [(50_000, stored), (least, opened(least)), (10**9, roomy := opened("1 GB"))]:
        with ThreadPoolExecutor(2) as callers:
            results = list(callers.map(lambda count, model=model: model(**rows(count)), counts := [1, 40, 0, 2, 1]))
        for count, found in zip(counts, results, strict=True):
            assert_same_bits(found, resident(**rows(count)))
        assert model.compilation.executable.experts.memory_bytes <= limit
    stats = roomy.expert_stats
    assert stats.requests - stats.hits == 3 * EXPERTS and stats.hits >= 2 * 3 * CHOSEN
    assert stats.bytes_read == stats.pages_read * PAGE_BYTES == stored.weight_bytes - first.offset
    assert stored.verify(rows(5)).ok
    with pytest.raises(LowfpError, match=f"must hold one expert, which takes {least:,} bytes"):
        opened(least - 1)

    ((path, _),), expected = cache.entries(), resident(**rows(40))
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[PAGE_BYTES + last.offset + 5] ^= 1
    for content, problem in [(whole[: PAGE_BYTES + last.offset + 9], "cut short"), (flipped, "checksum")]:
        path.write_bytes(whole)
        model = opened(least)
        with path.open("r+b") as file:
            file.truncate(0)
            os.pwrite(file.fileno(), content, 0)
            with pytest.raises(LowfpError, match=f"cannot read an expert from .*{problem}"):
                model(**rows(40))
            assert not path.exists()
            # The model still has the file open, so it needs neither its name nor a restart.
            os.pwrite(file.fileno(), whole, 0)
        assert_same_bits(model(**rows(40)), expected)


def test_a_model_over_the_caches_limit_says_what_to_do(empty_cache, monkeypatch):
    monkeypatch.setenv("LOWFP_CACHE_GB", "0.0001")
    with pytest.raises(LowfpError, match=r"over the cache's limit of 0.0001 GB; set LOWFP_CACHE_GB to 1"):
        opened("1MB")
    with pytest.warns(UserWarning, match="compiled again at each start.*set LOWFP_CACHE_GB to 1"):
        assert not opened().compilation.from_cache and not cache.entries()


def test_sizes_in_bytes():
    sizes = {"128MB": 128_000_000, " 1.5 gib": 3 * 2**29, "4096": 4096, "2k": 2000, 77: 77}
    assert {text: byte_count("it", text) for text in sizes} == sizes
    for bad in ("", "MB", "-1MB", "1e9", "12 parsecs", "0GB", 0, 1.5, True):
        with pytest.raises(LowfpError, match=r"^it "):
            byte_count("it", bad)


def test_a_mapped_entry_is_checked_and_outlives_its_name(empty_cache, monkeypatch):
    monkeypatch.setattr(entry, "LEAST_MAPPED_BYTES", 1)
    expected, mapped = opened()(**rows(9)), opened()
    assert not mapped.compilation.executable.weights.flags.writeable
    ((path, _),) = cache.entries()
    damaged = bytearray(path.read_bytes())
    damaged[PAGE_BYTES + mapped.weight_bytes - 1] ^= 1
    cache.trim(0)
    path.write_bytes(damaged)
    assert cache.load(path.stem) is None
    assert_same_bits(mapped(**rows(9)), expected)


def test_a_model_larger_than_memory(empty_cache, monkeypatch):
    graph, stack = lowfp.Graph(), normal(32, 128, 128) / 11
    x, chosen = graph.input("x", [1, 128]), graph.input("chosen", [1], "i64")
    expected = feed = normal(1, 128)
    for layer in range(8):
        x, expected = x.routed_matmul(graph.weight("w", np.roll(stack, layer, 0)), chosen), expected @ stack[5 - layer]
    graph.output("y", x)
    monkeypatch.setattr(buffers, "memory_bytes", lambda: 4 * stack.nbytes)
    assert relative_error(lowfp.compile(graph, expert_memory="1MB")(feed, [5]), expected) < 1e-4
    with pytest.raises(LowfpError, match="leave the experts on disk with expert_memory"):
        lowfp.compile(graph)
