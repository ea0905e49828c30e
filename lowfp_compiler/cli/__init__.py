"""`lowfp` and `lowfp-opt`. Commands import the compiler only when they run, which keeps `--help` quick."""
