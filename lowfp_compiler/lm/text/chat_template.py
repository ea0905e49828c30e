"""Renders a chat template, as transformers does.

A template is a program that comes with a download. Jinja's sandbox keeps it from the system, but not from running or
growing without end. So it runs in a process with limits, which stays for the next call.
"""

import atexit
import json
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple

from lowfp_compiler.errors import LowfpError, file_errors, needs_extra
from lowfp_compiler.lm.text import template_worker
from lowfp_compiler.locks import StateLock

MOST_SECONDS = 5

_turn = StateLock()
# The worker, while no call is using it. One that a call left halfway never comes back, so no answer goes astray.
_idle: list[Popen[bytes]] = []


class Rendered(NamedTuple):
    """`names` are all the variables that the template can read."""

    text: str
    names: list[str]


def render(template: str, variables: Mapping[str, Any]) -> Rendered:
    with needs_extra("text"):
        import jinja2  # noqa: F401
    request = f"{json.dumps([template, variables])}\n".encode()
    with file_errors("apply", "the chat template"), _turn.held:
        if _idle and _idle[0].poll() is not None:
            _stop_idle()
        worker = _idle.pop() if _idle else _start()
        try:
            answer = _exchange(worker, request)
        except BaseException:
            _stop(worker)
            raise
        _idle.append(worker)
    if "error" in answer:
        raise LowfpError(f"cannot apply the chat template: {answer['error']}")
    return Rendered(**answer)


def _start() -> Popen[bytes]:
    command = [sys.executable, "-P", template_worker.__file__, str(MOST_SECONDS)]
    # In a session of its own, Ctrl-C does not reach it. It ends with its input.
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)


def _exchange(worker: Popen[bytes], request: bytes) -> dict[str, Any]:
    assert worker.stdin and worker.stdout
    worker.stdin.write(request)
    worker.stdin.flush()
    if (answer := worker.stdout.readline()).endswith(b"\n"):
        return dict(json.loads(answer))
    if worker.wait() == -signal.SIGPROF:
        raise LowfpError(f"cannot apply the chat template: it does not end within {MOST_SECONDS} seconds")
    raise LowfpError(f"cannot apply the chat template: its process ended with status {worker.returncode}")


def _stop(worker: Popen[bytes]) -> None:
    """In a forked process this only closes the pipes, since `kill` spares what is not its own child."""
    with suppress(BrokenPipeError), worker:
        worker.kill()


def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


atexit.register(_stop_idle)
os.register_at_fork(after_in_child=_stop_idle)
