"""lowfp inside PyTorch. `backend.compile_graph` is what `torch.compile(module, backend="lowfp")` calls."""

from lowfp_compiler.torch.fake_quantization import fake_quantize

__all__ = ["fake_quantize"]
