"""Passes that simplify or expand a graph, whatever its precision."""
