"""A model folder: its texts, and its tensors mapped from one or more safetensors files."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import hub
from lowfp_compiler.files.kinds import head_of, kind_of
from lowfp_compiler.files.reading import beside, parse_json, read_text
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.checkpoint.config import Config, supported_config
from lowfp_compiler.lm.checkpoint.texts import NAMED_TEMPLATES, TEMPLATE, TOOL_TEMPLATE, UNFETCHED, require_fetched

TOKENIZER_TEXTS = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
GPTQ_FILE = "quantize_config.json"
MODELOPT_FILE = "hf_quant_config.json"
QUANTIZER_TEXTS = (GPTQ_FILE, MODELOPT_FILE)
TEXTS = ("config.json", "generation_config.json", TEMPLATE, TOOL_TEMPLATE, *TOKENIZER_TEXTS, *QUANTIZER_TEXTS)
ADAPTER = "adapter_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SOURCES = "a checkpoint folder, a .gguf file, a .lowfp file, hf:OWNER/NAME or hf:OWNER/NAME/file.gguf"


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    texts: dict[str, str]
    tensors: dict[str, Array]


def read_checkpoint(name: str | PathLike[str]) -> Checkpoint:
    # The config comes first, so that an unsupported model is refused before its weights are fetched.
    try:
        folder = hub.find_folder(name, "config.json")
    except LowfpError as error:
        if str(error).endswith(hub.NO_SUCH_FILE):
            raise LowfpError(f"{error}; if it has GGUF files, name one, as in {name}/FILE.gguf") from error
        raise
    if not folder.is_dir():
        what = kind_of(head_of(folder)) or f"not a folder; a language model is {SOURCES}"
        raise LowfpError(f"{folder} is {what}")
    _check_has_config(folder)
    config_text = read_text(folder / "config.json")
    config = supported_config(config_text)
    unfetched = hub.fetch_into(folder, name, [*TEXTS, ADAPTER])
    if (folder / ADAPTER).exists():
        raise LowfpError(
            f"{folder} has an adapter ({ADAPTER}) in it; move that to a folder of its own, and pass it as `adapter`"
        )
    templates = sorted(f"{NAMED_TEMPLATES}/{path.name}" for path in folder.glob(f"{NAMED_TEMPLATES}/[!.]*.jinja"))
    texts = {text: read_text(folder / text) for text in (*TEXTS, *templates) if (folder / text).exists()}
    if unfetched:
        texts[UNFETCHED] = "\n".join(unfetched)
    tensors: dict[str, Array] = {}
    for path in _weight_files(folder, name, parse_json(config_text, "config.json").get("transformers_weights")):
        tensors |= read_tensors(path)[0]
    has_codes = any(key.endswith(".qweight") or array.itemsize == 1 for key, array in tensors.items())
    if has_codes and not config.quantization and texts.keys().isdisjoint(QUANTIZER_TEXTS):
        require_fetched(texts, *QUANTIZER_TEXTS)
    if not any(key.startswith("model.") for key in tensors):
        # A model that was saved without its head lacks the prefix.
        tensors = {key if key.startswith("lm_head.") else f"model.{key}": array for key, array in tensors.items()}
    return Checkpoint(config, texts, tensors)


def _check_has_config(folder: Path) -> None:
    if (folder / "config.json").exists():
        return
    if (folder / ADAPTER).exists():
        raise LowfpError(f"{folder} is an adapter; open its base model, and pass this folder as `adapter` (--adapter)")
    if files := sorted(path.name for path in folder.glob("*.gguf")):
        raise LowfpError(f"{folder} has no config.json; name one of its GGUF files, such as {files[0]}")


def _weight_files(folder: Path, name: str | PathLike[str], named: object) -> list[Path]:
    """One file or the shards of an index, in transformers' order of preference. config.json may name either."""

    def fetched(referrer: Path, files: list[str]) -> list[Path]:
        # Names are checked before they are fetched, and the links that a download makes are checked after.
        for file in files:
            beside(referrer, file)
        hub.fetch_into(folder, name, files)
        return [beside(referrer, file) for file in files]

    if named is None:
        for file in (WEIGHTS, INDEX):
            hub.fetch_into(folder, name, [file])
            if (path := folder / file).exists():
                break
    else:
        [path] = fetched(folder / "config.json", [str(named)])
    if not path.exists():
        raise LowfpError(f"{name} has no {named or WEIGHTS}, whole or in shards; only safetensors weights are read")
    if not path.name.endswith(".index.json"):
        return [path]
    places = parse_json(read_text(path), path).get("weight_map")
    if not (places and isinstance(places, dict)) or not all(isinstance(shard, str) for shard in places.values()):
        raise LowfpError(f"{path} has no weight_map from tensors to files")
    return fetched(path, sorted(set(places.values())))
