"""Renders a chat template, as transformers does.

A template is a program that comes with a download. Jinja's sandbox keeps it from the system, but not from running or
growing without end. So it runs in a process of its own, with limits: this file, as a script.
"""

import json
import resource
import subprocess
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

MOST_SECONDS = 5
MOST_BYTES = 2**30
MOST_ADDED_CHARACTERS = 2**22


class TemplateError(Exception):
    pass


def render(template: str, variables: Mapping[str, Any]) -> str:
    request = json.dumps([template, variables], default=dict)
    done = subprocess.run([sys.executable, "-P", __file__], input=request.encode(), capture_output=True)
    if done.returncode < 0:
        raise TemplateError(f"it does not end within {MOST_SECONDS} seconds")
    if done.returncode:
        raise TemplateError(done.stderr.decode(errors="replace").strip())
    return str(json.loads(done.stdout))


def _render_here(template: str, variables: dict[str, Any]) -> str:
    from jinja2 import nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    sandbox.filters["tojson"] = to_json
    return sandbox.from_string(template).render(variables)


def _main() -> None:
    request = sys.stdin.buffer.read()
    limits = {resource.RLIMIT_CPU: MOST_SECONDS, resource.RLIMIT_CORE: 0}
    # Only Linux can limit a process's memory.
    limits |= {resource.RLIMIT_AS: MOST_BYTES} if sys.platform == "linux" else {}
    for kind, most in limits.items():
        if not 0 <= resource.getrlimit(kind)[1] < most:
            resource.setrlimit(kind, (most, most))
    try:
        text = _render_here(*json.loads(request))
    except MemoryError:
        sys.exit(f"it needs more than {MOST_BYTES >> 20} MiB of memory")
    except Exception as error:
        sys.exit(str(error) or type(error).__name__)
    if len(text) > 4 * len(request) + MOST_ADDED_CHARACTERS:
        sys.exit(f"it writes {len(text):,} characters, far more than any prompt")
    print(json.dumps(text))


if __name__ == "__main__":
    _main()
