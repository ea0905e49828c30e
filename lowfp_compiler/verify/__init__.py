"""`verify`: checks the code against the IR and the IR against the source graph, and measures the recipe's error."""
