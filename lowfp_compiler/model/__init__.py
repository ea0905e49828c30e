"""From what a user passes to `compile` to a program, its options and its executable."""
