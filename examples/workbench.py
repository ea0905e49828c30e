"""Checks a make-believe accelerator against golden values, and finds the layer where its adder is wrong.

python examples/workbench.py [FOLDER]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import lowfp_compiler as lowfp

HERE = Path(__file__).parent

# Six bits: one mantissa bit in the lowest binades, three from 1 to 4, and two above.
TAPER = lowfp.TaperedFormat({-3: 1, 0: 3, 2: 2}, bits=6)
ADDER = lowfp.Accumulator(group=16, fraction_bits=10, rounding="nearest-even")
DESIGN = lowfp.Recipe(TAPER, TAPER, lowfp.Summation(ADDER))

# The planted fault: in the second layer, the adder truncates where it should round.
TRUNCATING = lowfp.Summation(lowfp.Accumulator(group=16, fraction_bits=10, rounding="toward-zero"))
SILICON = replace(DESIGN, layers=[lowfp.Override(TAPER, TAPER, TRUNCATING, match="fc2")])


def main(folder: Path) -> None:
    digits = np.load(HERE / "digits_held_out.npz")
    model = lowfp.compile(HERE / "digits.onnx", DESIGN)
    accuracy = (model(digits["pixels"]).argmax(1) == digits["labels"]).mean()
    print(f"{TAPER.name}, summed in {ADDER}: {accuracy:.1%} of the digits are right")

    feeds = {"pixels": digits["pixels"][:4]}
    golden = model.trace(feeds)
    golden.save(folder / "golden")
    print(f"Wrote {len(golden)} files for $readmemh, such as {golden.hex_files()['fc2.weights.codes']}")

    # A testbench would write this folder, with $writememh.
    lowfp.compile(HERE / "digits.onnx", SILICON).trace(feeds, match="fc*").save(folder / "silicon")
    print(lowfp.diff(golden, folder / "silicon"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
