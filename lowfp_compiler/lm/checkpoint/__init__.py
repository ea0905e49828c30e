"""Reads a checkpoint's folder and its config."""
