"""lowfp inside PyTorch. `backend.compile_graph` is what `torch.compile(module, backend="lowfp")` calls."""
