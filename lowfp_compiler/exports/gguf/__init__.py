"""Writes a language model as a GGUF file."""
