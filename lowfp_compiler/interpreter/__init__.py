"""The NumPy meaning of each `nn` and `lowfp` op. It shares no arithmetic with the code generator."""
