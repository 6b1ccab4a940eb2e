"""One engine as if it were this process: it has this one's output and signals, and gives its exit code."""

import signal
import time
from contextlib import ExitStack, suppress

from serving import keeper
from serving.kv_sweep import sweeping
from serving.launch import Launch
from serving.leases import Lease
from serving.progress import POLL_S, Progress
from serving.replica import Replica, StartFailed


def run_in_foreground(launch: Launch, host: str, port: int, lease: Lease, progress: Progress) -> int:
    """`lease` holds the reservation of the launch's memory."""
    received: list[int] = []
    for number in keeper.PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup SIGHUP stays ignored.
            signal.signal(number, lambda number, _: received.append(number))
    progress.say(f"The engine has {launch.tiers_summary}")
    with ExitStack() as stack:
        if launch.shared:
            stack.enter_context(sweeping(launch.shared.kv_dir, progress))
        # With no grace period, `kill -9` on this process ends the engine at once too.
        replica = Replica("the engine", launch, host, port, None, 0, progress)
        stack.callback(replica.close)
        with suppress(StartFailed):
            while not received and not replica.has_started():
                time.sleep(2 * POLL_S)
        lease.reserve(0)
        return _wait(replica, received)


def _wait(replica: Replica, received: list[int]) -> int:
    passed_on = 0
    while (exit_code := replica.process.exit_code) is None:
        if received.count(signal.SIGINT) > 1:
            replica.process.kill()
        elif passed_on < len(received):
            replica.process.send_signal(received[passed_on])
            passed_on += 1
        replica.stop_if_weights_changed()
        time.sleep(POLL_S)
    return exit_code
