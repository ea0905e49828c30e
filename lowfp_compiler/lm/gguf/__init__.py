"""Reads a GGUF file as a checkpoint: its container, its config, the names of its tensors and its tokenizer."""
