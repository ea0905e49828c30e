"""Reads a PEFT LoRA folder into a checkpoint. The two stay apart until a graph is built, which a cached start skips."""

from dataclasses import replace
from os import PathLike

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import hub
from lowfp_compiler.files.reading import parse_json, read_text
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.lm.checkpoint.folder import ADAPTER, Checkpoint

WEIGHTS = "adapter_model.safetensors"
# Begins the names of the adapter's tensors among those of the checkpoint.
PREFIX = "adapter "
# The keys that say how an adapter was trained, or what its tensors show, or that merging honours. Any other key that is
# set makes it another kind of adapter, such as `use_dora`.
_PLAIN_KEYS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "bias", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying", "inference_mode"),
}
# The other initialisations change the base weights, which the adapter then does not fit.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def with_adapter(checkpoint: Checkpoint, name: str | PathLike[str]) -> Checkpoint:
    if checkpoint.config.is_from_gguf:
        raise LowfpError("an adapter merges into the float weights of a checkpoint folder, and not into a GGUF file")
    if not (folder := hub.find_folder(name, ADAPTER)).is_dir():
        raise LowfpError(f"{folder} is not a folder; an adapter is a PEFT folder with an {ADAPTER}, or hf:OWNER/NAME")
    keys = parse_json(text := read_text(folder / ADAPTER), folder / ADAPTER)
    if str(keys.get("peft_type")).upper() != "LORA":
        raise LowfpError(f"adapters of the peft_type {keys.get('peft_type')} are not supported; LORA is")
    unusual = [key for key, value in keys.items() if value and key not in _PLAIN_KEYS]
    if unusual := unusual or ([] if keys.get("init_lora_weights", True) in _PLAIN_STARTS else ["init_lora_weights"]):
        raise LowfpError(f"the adapter's {unusual[0]} = {keys[unusual[0]]!r} is not supported; merge it with PEFT")
    hub.fetch_into(folder, name, [WEIGHTS])
    if not (folder / WEIGHTS).exists():
        raise LowfpError(f"{name} has no {WEIGHTS}; only safetensors weights are read")
    own = {
        PREFIX + key.removeprefix("base_model.model."): array
        for key, array in read_tensors(folder / WEIGHTS)[0].items()
    }
    if not own:
        raise LowfpError(f"{folder / WEIGHTS} holds no tensors")
    return replace(checkpoint, texts=checkpoint.texts | {ADAPTER: text}, tensors=checkpoint.tensors | own)
