"""Writes a language model as a checkpoint for transformers and vLLM."""
