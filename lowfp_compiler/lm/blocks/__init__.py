"""The blocks that families share, each built as ops from its description."""
