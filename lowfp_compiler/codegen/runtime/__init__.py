"""Generates the runtime: the code around a graph's kernels, which checks a call and gives it memory and threads."""
