"""Progress on stderr: a spinner on a terminal, and a line now and then in a pipe."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.text import Text

POLL_S = 0.1
PIPED_LINE_EVERY_S = 10


class Progress:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)

    def say(self, text: str) -> None:
        # After a hang-up the terminal is gone, and there are still processes to stop.
        with suppress(OSError):
            self._console.print(Text(text), soft_wrap=True)

    @contextmanager
    def step(self, title: str) -> Iterator[Callable[[str], None]]:
        """Show that `title` is under way. Call what this yields, often, with any detail."""
        started_s = said_s = time.monotonic()

        def line(detail: str) -> str:
            return f"{title}{': ' if detail else ''}{detail} ({time.monotonic() - started_s:.0f} s)"

        def say_now_and_then(detail: str) -> None:
            nonlocal said_s
            if time.monotonic() - said_s >= PIPED_LINE_EVERY_S:
                said_s = time.monotonic()
                self.say(line(detail))

        if self._console.is_interactive:
            with self._console.status(Text(title), refresh_per_second=4) as status:
                yield lambda detail: status.update(Text(line(detail)))
            self.say(line("done"))
        else:
            self.say(title)
            yield say_now_and_then

    def until(self, title: str, done: Callable[[], bool], detail: Callable[[], str] = str) -> None:
        with self.step(title) as show:
            while not done():
                show(detail())
                time.sleep(POLL_S)
