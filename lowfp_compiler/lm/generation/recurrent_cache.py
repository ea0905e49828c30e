"""The states of a decoder's recurrent layers. They sum up all tokens so far, so they rewind only to a snapshot."""

from collections.abc import Mapping, Sequence

from lowfp_compiler.formats.wide import Array

States = Mapping[str, Array]
# A session keeps the states at the ends of its last few prompts, since a conversation rewinds to about there.
MOST_SNAPSHOTS = 4
# A call with more tokens than this reads a prompt.
LONGEST_STEP = 8
# The length of a slot whose arrays are being written.
_UNKNOWN = -1


class RecurrentCache:
    """Arrays are [sequences, ...]. A call reads `current` and writes `spare`.

    If the call is for all slots, the two swap, which leaves the states from before it as a free snapshot. That is what
    lets wrong guesses be taken back. A length of 0 needs no snapshot, since the graph then starts from zeros.
    """

    def __init__(self, current: States, spare: States, sequences: int) -> None:
        self.current, self.spare = current, spare
        self._lengths, self._spare_lengths = [0] * sequences, [_UNKNOWN] * sequences
        self._snapshots: list[dict[int, States]] = [{} for _ in range(sequences)]

    def last_kept(self, slot: int, length: int) -> int:
        """The most tokens, up to `length`, after which there are states."""
        kept = 0, self._lengths[slot], self._spare_lengths[slot], *self._snapshots[slot]
        return max(each for each in kept if each <= length)

    def _states_at(self, slot: int, length: int) -> States:
        if length in self._snapshots[slot]:
            return self._snapshots[slot][length]
        arrays = self.current if length == self._lengths[slot] else self.spare
        return {name: array[slot] for name, array in arrays.items()}

    def fork(self, slot: int, length: int, into: "RecurrentCache", to_slot: int) -> None:
        """As `Caches.fork`, with what is kept of the first `length` tokens."""
        length = self.last_kept(slot, length)
        snapshots = {each: states for each, states in self._snapshots[slot].items() if each <= length}
        if length and (into, to_slot, length) != (self, slot, self._lengths[slot]):
            states, into._lengths[to_slot] = self._states_at(slot, length), _UNKNOWN
            for name, array in states.items():
                into.current[name][to_slot] = array
        into._lengths[to_slot], into._spare_lengths[to_slot], into._snapshots[to_slot] = length, _UNKNOWN, snapshots

    def commit(self, first: int, lengths: Sequence[int]) -> None:
        """After a call that has taken the slots from `first` on to these lengths."""
        stop, before = first + len(lengths), self._lengths
        if len(lengths) == len(before):
            # In one statement, so that Ctrl-C cannot part the arrays from their lengths.
            self.current, self.spare, self._lengths, self._spare_lengths = self.spare, self.current, [*lengths], before
        else:
            self._lengths[first:stop] = [_UNKNOWN] * len(lengths)
            for name, array in self.current.items():
                array[first:stop] = self.spare[name][first:stop]
            self._lengths[first:stop] = lengths
        if len(before) == 1 and lengths[0] - before[0] > LONGEST_STEP:
            states = {name: array[0].copy() for name, array in self.current.items()}
            self._snapshots[0] = dict([*self._snapshots[0].items(), (lengths[0], states)][-MOST_SNAPSHOTS:])
