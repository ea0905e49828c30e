"""Reads the data that users calibrate or measure on: feeds, .npz files, a folder of those, or text."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np

from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import hub
from lowfp_compiler.files.reading import as_source, parse_json, read_text
from lowfp_compiler.formats.arrays import as_array
from lowfp_compiler.formats.catalog import dtype_of
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.text.tokenizer import Text, load_tokenizer
from lowfp_compiler.runtime.signature import Port, Signature

DataLike: TypeAlias = Iterable[Any] | str | PathLike[str]

WINDOW_TOKENS = 256
# A long text is sampled evenly, down to about this many tokens.
MOST_TOKENS = 8192
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def read_arrays(path: str | Path) -> Array | dict[str, Array]:
    # zipfile raises a `RuntimeError` for a member that seems encrypted, or compressed in an unknown way.
    damaged = (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)
    with file_errors("read", path):
        try:
            content = np.load(as_source(Path(path)), allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            with content:
                return dict(content)
        except damaged as error:
            raise LowfpError(f"{path} is not a whole .npy or .npz file of numbers; write it with numpy.save") from error


def as_saved(port: Port, array: Array) -> Array:
    """Restores the dtype of a bfloat16 or FP8 array, which NumPy saves as raw bytes."""
    wanted = dtype_of(port.spec.element)
    return array.view(wanted) if array.dtype == f"V{wanted.itemsize}" else array


class Data:
    """Calibration data. Each item is a feed, a path or, for a language model, token ids.

    `origin` is the model's path or hub name, beside which an ONNX model's tokenizer is looked for.
    """

    def __init__(self, given: DataLike, origin: Any = None) -> None:
        if isinstance(given, Mapping) or not isinstance(given, Iterable | PathLike):
            raise LowfpError("calibration is a path or an iterable of feeds, such as [{'x': x1}, {'x': x2}]")
        self.items, self.origin = [given] if isinstance(given, str | PathLike) else list(map(_copy, given)), origin
        if not self.items:
            raise LowfpError("calibration holds no feeds")

    def feeds(self, signature: Signature, texts: Mapping[str, str]) -> list[dict[str, Array]]:
        found = []
        for item in self.items:
            for feed in self._read(Path(item), signature.fed, texts) if isinstance(item, str | PathLike) else [item]:
                if texts and not (isinstance(feed, Mapping) and len(feed) > 1):
                    ids: Any = next(iter(feed.values()), []) if isinstance(feed, Mapping) else feed
                    feed = decoder_feeds(np.reshape(ids, -1))
                found.append(signature.accept(feed))
        return found

    def _read(self, path: Path, ports: Mapping[str, Port], texts: Mapping[str, str]) -> Iterator[Any]:
        path = path.expanduser()
        if path.is_dir():
            files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in (".npz", ".npy"))
            if not files:
                raise LowfpError(f"{path} holds no .npz files")
            yield from (_read_feed(file, ports) for file in files)
        elif path.suffix.lower() in (".npz", ".npy"):
            yield _read_feed(path, ports)
        elif not (text := read_text(path)).strip():
            raise LowfpError(f"{path} holds no text")
        elif texts:
            yield from _windows(Text(texts).encode(text), Config.parse(texts["config.json"]).context)
        else:
            yield from self._lines(text, ports)

    def _lines(self, text: str, ports: Mapping[str, Port]) -> Iterator[dict[str, Any]]:
        """Each line is one input of a text encoder."""
        if "input_ids" not in ports or not ports.keys() <= {*TOKEN_INPUTS}:
            raise LowfpError(f"text suits a model that takes input_ids; for {', '.join(ports)}, give .npz files")
        # An encoder's tokenizer keeps its truncation, which is how it knows the model's longest input.
        tokenizer, _ = load_tokenizer(parse_json(read_text(path := hub.find_near(self.origin, "tokenizer.json")), path))
        encodings = [tokenizer.encode(line) for line in text.splitlines() if line.strip()]
        lines = [list(map(int, compress(each.ids, each.attention_mask)))[:WINDOW_TOKENS] for each in encodings]
        for ids in _sampled(lines):
            values = ids, [1] * len(ids), [0] * len(ids), list(range(len(ids)))
            yield {name: [row] for name, row in zip(TOKEN_INPUTS, values, strict=True) if name in ports}


def _copy(item: Any) -> Any:
    """A loader may fill one buffer again for each batch."""
    if isinstance(item, Mapping):
        return {name: _copy(value) for name, value in item.items()}
    if hasattr(item, "__array__") or hasattr(item, "__dlpack__") or isinstance(item, memoryview):
        return as_array("a calibration feed", item).copy()
    return list(map(_copy, item)) if isinstance(item, Sequence) and not isinstance(item, str | bytes) else item


def _read_feed(path: Path, ports: Mapping[str, Port]) -> dict[str, Array]:
    """Reads one feed. Arrays that name no input, such as labels, are ignored; unnamed ones fill inputs in order."""
    content = read_arrays(path)
    arrays = content if isinstance(content, dict) else {"arr_0": content}
    if all(name.startswith("arr_") for name in arrays) and not ports.keys() & arrays.keys():
        arrays = dict(zip(ports, arrays.values(), strict=False))
    return {name: as_saved(ports[name], array) for name, array in arrays.items() if name in ports} or arrays


def _windows(ids: list[int], context: int) -> list[list[int]]:
    size = max(1, min(WINDOW_TOKENS, context, (len(ids) + 1) // 2))
    return _sampled([ids[start : start + size] for start in range(0, len(ids), size)])


def _sampled(pieces: list[list[int]]) -> list[list[int]]:
    return pieces[:: 1 + sum(map(len, pieces)) // MOST_TOKENS]
