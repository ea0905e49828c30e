"""`verify`: the code against the IR, the IR against the source graph, and the recipe's cost."""
