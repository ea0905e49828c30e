"""Llama-family decoders, from a safetensors folder."""
