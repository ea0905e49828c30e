"""Tools to build, query and rewrite graphs: the builder, `Tensor`, `Program` and the base class of passes."""
