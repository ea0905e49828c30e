"""The process that renders chat templates: this file, as a script. It answers each line of JSON with another."""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

MOST_BYTES = 2**30
MOST_ADDED_CHARACTERS = 2**22


@lru_cache(maxsize=16)
def _compiled(template: str) -> tuple[Any, list[str]]:
    """The template in transformers' dialect of Jinja, and the names that it reads."""
    from jinja2 import TemplateError, nodes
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
    tree = sandbox.parse(template)
    names = sorted({name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"})
    return sandbox.from_string(tree), names


def _answer(request: bytes) -> dict[str, Any]:
    try:
        source, variables = json.loads(request)
        template, names = _compiled(source)
        text = template.render(variables)
    except MemoryError:
        return {"error": f"it needs more than {MOST_BYTES >> 20} MiB of memory"}
    except Exception as error:
        return {"error": str(error) or type(error).__name__}
    if len(text) > 4 * len(request) + MOST_ADDED_CHARACTERS:
        return {"error": f"it writes {len(text):,} characters, far more than any prompt"}
    return {"text": text, "names": names}


def _main() -> None:
    # Only Linux can limit a process's memory.
    if sys.platform == "linux" and not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < MOST_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    # This signal ends the process, even inside one long multiplication.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
        print(json.dumps(_answer(request)), flush=True)


if __name__ == "__main__":
    _main()
