#!/usr/bin/env bash
# Installs lowfp as a user would, from a wheel and from a git URL, and does the main job outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$checkout"/examples/digits{.onnx,_held_out.npz} "$checkout/examples/similar_sentences.py" .
unset PYTHONPATH

main_job() {
  export LOWFP_CACHE_DIR=$scratch/$1/cache
  "$1/bin/lowfp" compile digits.onnx --recipe e4m3 -o digits.lowfp
  "$1/bin/lowfp" verify digits.lowfp
  "$1/bin/lowfp" build digits.lowfp --name digits -o "$1/built"
  "$1/bin/lowfp-opt" --help > /dev/null
}

"${PYTHON:-python3}" -m venv from-git
from-git/bin/pip install --quiet "git+file://$checkout"
main_job from-git
if from-git/bin/lowfp report digits.onnx -o report.html 2> error; then exit 1; fi
grep -F "pip install '.[report]'" error

"${PYTHON:-python3}" -m venv from-wheel
from-wheel/bin/pip wheel --quiet --no-deps "git+file://$checkout"
from-wheel/bin/pip install --quiet "$(echo lowfp_compiler-*.whl)[hub,report,text]"
main_job from-wheel
from-wheel/bin/lowfp report digits.onnx --recipe hif8 -o report.html
from-wheel/bin/lowfp verify hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx --recipe e4m3
from-wheel/bin/python similar_sentences.py
