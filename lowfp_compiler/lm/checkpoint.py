"""A model folder: its texts, and its tensors mapped from one or more safetensors files."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import beside, parse_json, read_text
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends import hub
from lowfp_compiler.frontends.tensor_file import read_tensors
from lowfp_compiler.lm.config import Config

TEXTS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    texts: dict[str, str]
    tensors: dict[str, Array]


def read_checkpoint(name: str | PathLike[str]) -> Checkpoint:
    # The config comes first, so that an unsupported model is refused before its weights are fetched.
    folder = hub.find_folder(name, "config.json")
    if not folder.is_dir():
        raise LowfpError(f"{folder} is not a folder; a language model is a checkpoint folder or hf:OWNER/NAME")
    config = Config.parse(read_text(folder / "config.json"))
    config.rotary_frequencies()
    hub.fetch_into(folder, name, [*TEXTS, INDEX])
    texts = {text: read_text(folder / text) for text in TEXTS if (folder / text).exists()}
    shards = _shards(folder)
    paths = [folder / shard if shard == WEIGHTS else beside(folder / INDEX, shard) for shard in shards]
    hub.fetch_into(folder, name, shards)
    tensors: dict[str, Array] = {}
    for path in paths:
        tensors |= read_tensors(path)[0]
    return Checkpoint(config, texts, tensors)


def _shards(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    places = parse_json(read_text(folder / INDEX), folder / INDEX).get("weight_map")
    if not (places and isinstance(places, dict)) or not all(isinstance(shard, str) for shard in places.values()):
        raise LowfpError(f"{folder / INDEX} has no weight_map from tensors to files")
    return sorted(set(places.values()))
