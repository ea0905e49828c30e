"""Golden values by name, and their files: safetensors, or a folder of hex files for Verilog's `$readmemh`."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from lowfp_compiler.errors import choose, file_errors
from lowfp_compiler.files.mapping import in_pieces
from lowfp_compiler.files.reading import read_text
from lowfp_compiler.files.tensor_file import write_tensors
from lowfp_compiler.files.writing import atomic_write, check_suffix, not_ours, output_target
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import Array

VERSION = "1"
LONGEST_STEM = 200


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Mapping[str, Array]):
    """Arrays by name, in the order that the model computes them. A narrow format's array holds its codes, as uint8.

    For each name, `layers` has the layer that it belongs to, and `elements` its format or type.
    """

    arrays: dict[str, Array]
    layers: dict[str, str]
    elements: dict[str, Element]

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def __repr__(self) -> str:
        return f"Trace<{len(self)} tensors of {len(set(self.layers.values()))} layers>"

    def save(self, path: str | PathLike[str], format: str | None = None) -> None:
        """Writes "safetensors" or a folder of "hex" files. By default, a path that has no suffix gets hex."""
        path = Path(path).expanduser()
        if choose("format", format or ("safetensors" if path.suffix else "hex"), ("safetensors", "hex")) != "hex":
            check_suffix(path, "a trace", ".safetensors")
            types = {name: element.name for name, element in self.elements.items()}
            return write_tensors(path, self.arrays, {"lowfp trace": VERSION, "types": json.dumps(types)})
        with file_errors("write", path):
            files = {name: path / file_name for name, file_name in self.hex_files().items()}
            for name, place in files.items():
                if output_target(place).exists() and tensor_in(place) != name:
                    raise not_ours(place, path)
            path.mkdir(parents=True, exist_ok=True)
            for name, place in files.items():
                with atomic_write(place, durable=False) as file:
                    file.writelines(_hex_lines(name, self[name], self.elements[name]))
        return None

    def hex_files(self) -> dict[str, str]:
        """Each tensor's file name. It is safe in a path, and in a Verilog string."""
        files: dict[str, str] = {}
        taken = set()
        for number, name in enumerate(self):
            # Letters of other scripts are kept as their numbers, since they are what tells such names apart.
            spelled = "".join(each if each.isascii() else f"u{ord(each):04x}" for each in name)
            stem = re.sub(r"[^A-Za-z0-9_.-]", "_", spelled)[-LONGEST_STEM:].lstrip("._-")
            files[name] = f"{stem}+{number}.hex" if stem.lower() in taken else f"{stem}.hex"
            taken.add(stem.lower())
        return files


def _hex_lines(name: str, array: Array, element: Element) -> Iterator[bytes]:
    """One word to a line, with the last axis fastest."""
    yield f"// {json.dumps(name)} {element.name} {list(array.shape)}\n".encode()
    for piece in in_pieces(array):
        lines = piece.view(f"u{array.itemsize}").byteswap().tobytes().hex("\n", array.itemsize).encode() + b"\n"
        # A simulator warns of a digit that its memory has no room for.
        yield np.frombuffer(lines, np.uint8).reshape(-1, 3)[:, 1:].tobytes() if element.bits <= 4 else lines


def tensor_in(path: Path) -> str | None:
    """The name in the first line of a hex file that `save` wrote. None for a testbench's own."""
    with path.open("rb") as file, suppress(ValueError):
        if header := re.fullmatch(rb'// (".*") \w+ \[[\d, ]*\]\s*', file.readline()):
            return str(json.loads(header[1]))
    return None


def read_hex(path: Path, word_bytes: int) -> Array:
    """The words of a file that `$writememh` wrote, or `$readmemh` could read, from address 0 and with no gap."""
    text, words = re.sub(r"//[^\n]*|/\*.*?\*/", " ", read_text(path), flags=re.DOTALL), list[int]()
    with file_errors("read", path, ValueError, OverflowError):
        for token in text.split():
            if not re.fullmatch(r"@?[0-9a-fA-F][0-9a-fA-F_]*", token):
                raise ValueError(f"word {len(words)} is {token[:20]!r}, which is no hexadecimal number")
            number = int(token.lstrip("@").replace("_", ""), 16)
            if not token.startswith("@"):
                words.append(number)
            elif number != len(words):
                raise ValueError(f"it jumps from address {len(words):#x} to {number:#x}")
        if max(words, default=0) >> 8 * word_bytes:
            raise ValueError(f"it has a word of more than {8 * word_bytes} bits")
        return np.array(words, f"u{word_bytes}")
