"""The names of a checkpoint's text files. A model keeps their contents as its `texts`."""

from collections.abc import Mapping

from lowfp_compiler.errors import LowfpError

TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
TOOL_TEMPLATE = f"{NAMED_TEMPLATES}/tool_use.jinja"
# The text that lists, one to a line, the files that the hub may have but could not be asked for.
UNFETCHED = "unfetched"


def require_fetched(texts: Mapping[str, str], *files: str, otherwise: str = "") -> None:
    """Raises if one of the files may exist but was not read, since the result could be wrong without it."""
    if missing := [file for file in files if file in texts.get(UNFETCHED, "").splitlines()]:
        raise LowfpError(
            f"the checkpoint was read offline, and the hub's cache lacks {', '.join(missing)}; read it once online, "
            f"or {otherwise or 'name its folder in the cache to use only what is there'}"
        )
