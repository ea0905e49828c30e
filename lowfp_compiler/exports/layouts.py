"""The names of the layouts that `export` writes. They are apart from the exporters, which take long to import."""

GRAPH_LAYOUTS = ("qdq", "matmul-nbits", "linalg")
CHECKPOINT_LAYOUTS = ("block-fp8", "compressed-tensors")
