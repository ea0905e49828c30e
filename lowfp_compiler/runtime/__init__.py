"""Loads object code and calls it: threads, buffers and the cache. It imports neither xDSL nor ONNX."""
