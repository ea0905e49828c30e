"""Checks that a model with free sizes is one compile, saves, and agrees with onnxruntime."""

import warnings
from unittest import mock

import numpy as np
import onnxruntime
from helpers import assert_same_bits

import lowfp_compiler as lowfp
from lowfp_compiler.codegen import native


def assert_general(content, all_feeds, folder, tolerance=1e-5):
    """`content` is ONNX as bytes, or a path. Gives the model as it was loaded again."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = lowfp.compile(content)
        model.save(folder / "general.lowfp")
        loaded = lowfp.load(folder / "general.lowfp")
    session = onnxruntime.InferenceSession(content)
    with mock.patch.object(native, "emit_objects", side_effect=AssertionError("a new size was compiled")):
        for feeds in all_feeds:
            found = loaded.run(feeds).values()
            for ours, again, theirs in zip(model.run(feeds).values(), found, session.run(None, feeds), strict=True):
                assert_same_bits(again, ours)
                assert ours.shape == theirs.shape
                assert np.abs(ours - theirs).max(initial=0) <= tolerance * np.abs(theirs).max(initial=0)
    return loaded
