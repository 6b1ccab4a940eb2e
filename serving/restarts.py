"""Starting dead replicas again."""

from collections.abc import Sequence
from dataclasses import dataclass

from serving.errors import ServingError
from serving.progress import Progress
from serving.replica import Replica

FIRST_DELAY_S = 1
LONGEST_DELAY_S = 60
# A replica that served this long starts over from the first delay.
STABLE_S = 300


@dataclass
class _State:
    """Serving, waiting for `due_s`, or starting."""

    serving_since_s: float | None = None
    due_s: float | None = None
    is_starting: bool = False
    next_delay_s: float = FIRST_DELAY_S


class Restarts:
    """For replicas that are all serving. Call `step` often."""

    def __init__(self, replicas: Sequence[Replica], progress: Progress) -> None:
        self._states = {replica: _State() for replica in replicas}
        self._progress = progress

    def step(self, now_s: float) -> None:
        for replica, state in self._states.items():
            try:
                self._advance(replica, state, now_s)
            except (ServingError, OSError) as error:
                self._back_off(replica, state, str(error), now_s)

    def _advance(self, replica: Replica, state: _State, now_s: float) -> None:
        if state.due_s is not None:
            if now_s >= state.due_s and not self._gpu_is_being_measured(replica):
                replica.restart()
                state.due_s, state.is_starting = None, True
        elif state.is_starting:
            if replica.has_started():
                state.is_starting, state.serving_since_s = False, now_s
                self._progress.say(f"{replica.name.capitalize()} is back")
        elif replica.process.exit_code is not None:
            self._back_off(replica, state, replica.exit_report(keep_as="died"), now_s)
        else:
            replica.stop_if_weights_changed()

    def _back_off(self, replica: Replica, state: _State, report: str, now_s: float) -> None:
        if state.serving_since_s is not None and now_s - state.serving_since_s >= STABLE_S:
            state.next_delay_s = FIRST_DELAY_S
        self._progress.say(f"Restarting {replica.name} in {state.next_delay_s:.0f} s: {report}")
        state.serving_since_s, state.due_s, state.is_starting = None, now_s + state.next_delay_s, False
        state.next_delay_s = min(2 * state.next_delay_s, LONGEST_DELAY_S)

    def _gpu_is_being_measured(self, replica: Replica) -> bool:
        """A vLLM that is starting sizes its cache by watching the GPU's free memory change."""
        placement = replica.launch.placement
        return any(
            state.is_starting and placement.shares_a_gpu_with(other.launch.placement)
            for other, state in self._states.items()
        )
