"""What a block's tiles have changed besides their results, and how to take it back."""

from collections.abc import Callable

import torch

from tilemlp._paths import state
from tilemlp._paths.draws import DRAWS, Draws
from tilemlp._paths.replay import Circumstances
from tilemlp._paths.watch import Unrepeatable, Watch

CHANGES_STATE = "it changes an attribute or other state, which every tile would change again"
REMEDY = "Call tilemlp.unpatch on this MLP, or call the block without tilemlp.tiled."

_COUNTS_AND_SIZES = (int, float, tuple, torch.Size)  # these would be a tile's, not the input's


class Effects:
    """The module's state, and that of the objects which it holds, must stay as it is.

    A hook may keep notes in its closure, such as a count of calls, if they hold nothing of the
    tokens. Should they affect the result, the traces show it.
    """

    def __init__(self, function: Callable[..., object], circumstances: Circumstances) -> None:
        functions = [function, *filter(callable, circumstances.other_objects)]
        self._closures = state.Snapshot(state.reached_from(functions))
        self._draws = Draws([function, *circumstances.other_objects])
        self.start_from(circumstances)
        self._at_first = [self._closures, *self._guarded]
        self._rewind_random_state = circumstances.rewind_random_state

    def start_from(self, circumstances: Circumstances) -> None:
        objects = [one for one in circumstances.other_objects if not callable(one)]
        self._guarded = [circumstances.module_state, state.Snapshot(state.reached_from(objects))]

    def changed_state(self) -> bool:
        return any(snapshot.has_changed() for snapshot in self._guarded)

    def were_setting_up(self, watch: Watch) -> bool:
        """Whether a tile set a flag or cached a constant. Raises Unrepeatable if it did more."""
        if self._draws.have_happened():
            raise Unrepeatable(f"it {DRAWS}")
        changed = self.changed_state()
        if watch.left_a_tensor() and not changed and not self._closures.has_changed():
            watch.collect_garbage()
        if watch.left_tokens() or watch.left_a_graph():
            self._take_back(watch)
            raise Unrepeatable("it sets a tensor aside, which would be only one tile's")
        if watch.reads_values and (changed or self._closures.has_changed()):
            raise Unrepeatable(CHANGES_STATE)
        stored = [value for one in self._guarded for value in one.new_values()] if changed else []
        if any(type(value) in _COUNTS_AND_SIZES for value in stored):
            raise Unrepeatable(CHANGES_STATE)
        return changed or watch.left_a_tensor()

    def _take_back(self, watch: Watch) -> None:
        self.undo()
        watch.collect_garbage()
        if watch.left_tokens() or watch.left_a_graph():
            raise RuntimeError(
                "tilemlp: a block sets a tensor aside, which is only one tile's, in a place from "
                f"which it cannot be taken back. {REMEDY}"
            )

    def undo(self) -> None:
        for snapshot in self._at_first:
            snapshot.restore()
        self._draws.undo()
        self._rewind_random_state()
