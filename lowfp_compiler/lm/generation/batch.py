"""A running batch, which requests join and leave."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.generation.completion import Completion
from lowfp_compiler.lm.generation.generation import Generation
from lowfp_compiler.lm.generation.slots import Slots

Stop = int | str | Iterable[int | str] | None


class Batch:
    """Requests that share the model's calls, from `LanguageModel.batch`. Each gets the tokens that it gets alone.

    Call `step` while the batch is true, or iterate the completions, from any threads: that steps all of them.
    """

    def __init__(self, slots: Slots, complete: Callable[..., Completion]) -> None:
        self._slots, self._complete = slots, complete
        # Guards the completions. It is not held during the model's call, so other threads can add and read meanwhile.
        self._changed, self._is_stepping = threading.Condition(), False
        self._completions: dict[Generation, Completion] = {}

    def __len__(self) -> int:
        """The requests that are running or waiting."""
        return sum(not generation.is_done for generation in list(self._completions))

    def add(self, token_ids: Any, max_new_tokens: int = 64, stop: Stop = None, **options: Any) -> Completion:
        """Queues a request, with the options of `generate`. Its completion's `close` takes it out again."""
        return self._join(self._complete(token_ids, max_new_tokens, stop, **options))

    def interleaved(self, completions: Sequence[Completion]) -> Iterator[tuple[int, int]]:
        """Runs them all, and yields (index, id) as they come."""
        places, shown = {self._join(each): index for index, each in enumerate(completions)}, [0] * len(completions)
        while served := self.step():
            for completion in served:
                if completion.error:
                    raise completion.error
                index, ids = places[completion], completion.ids
                yield from ((index, token) for token in ids[shown[index] :])
                shown[index] = len(ids)

    def _join(self, completion: Completion) -> Completion:
        with self._changed:
            completion.run_by(self._step_or_wait, self._changed)
            self._completions[completion.generation] = completion
            self._slots.waiting.append(completion.generation)
        return completion

    def step(self) -> list[Completion]:
        """Reads a waiting prompt if there is a place for it, or else adds a token to every running request.

        Returns those that it served. One that fails ends with its `error`, and the others go on.
        """
        while (served := self._step_or_wait()) is None:
            pass
        return served

    def _step_or_wait(self) -> list[Completion] | None:
        """None if another thread made the step."""
        with self._changed:
            if self._is_stepping:
                self._changed.wait()
                return None
            self._is_stepping = True
        try:
            return self._step()
        finally:
            with self._changed:
                self._completions = {each: own for each, own in self._completions.items() if not each.is_done}
                self._is_stepping = False
                self._changed.notify_all()

    def _step(self) -> list[Completion]:
        try:
            found, failure = self._slots.step(), None
        except LowfpError as error:
            found, failure = [], error
        with self._changed:
            served = [self._completions[generation] for generation in self._slots.serving]
            if failure:
                for completion in served:
                    completion.fail(failure)
            for completion, logits in zip(served, found, strict=False):
                try:
                    if not completion.generation.is_done:
                        completion.generation.advance(logits)
                except Exception as error:
                    completion.fail(error)
            return served
