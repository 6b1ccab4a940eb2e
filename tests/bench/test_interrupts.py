"""Ctrl-C stops any bench command with one line, and leaves nothing behind."""

import asyncio
import json
import signal
import subprocess
import sys
from threading import Event

import pytest

from tests.fakes.background import wait_until
from tests.support.messages import user

LINE = "warmline bench: interrupted\n"


@pytest.mark.parametrize("name", ["replay", "recall"])
def test_a_command_stops_without_waiting_for_its_call(sandbox, engines, name):
    engine, arrived, released = engines[0], Event(), Event()

    async def hold(_):
        arrived.set()
        await asyncio.to_thread(released.wait)

    engine.script.extend([hold] * 20)
    (file := sandbox.folder / "chat.json").write_text(json.dumps({"messages": [user("Hello")]}))
    words = {"replay": [file, "--replica", engine.url], "recall": ["--url", engine.url, "--questions", 1]}
    command = sandbox.warmline("bench", name, *words[name])
    try:
        wait_until(lambda: arrived.is_set() or command.process.poll() is not None, timeout_s=400)
        command.signal(signal.SIGINT)
        assert command.wait() == 130, command.stderr
    finally:
        released.set()
    assert command.stderr.endswith(LINE) and "Traceback" not in command.stderr
    assert sandbox.processes() == []
    assert list((sandbox.folder / "tmp").iterdir()) == []


SIGNALLED_IN_A_TASK = """
import asyncio, signal, sys, threading
from warmline.commands.bench import bench

async def call():
    signal.raise_signal(int(sys.argv[1]))
    await asyncio.Event().wait()

async def play():
    await asyncio.wait([asyncio.create_task(call())])

@bench.command()
def probe():
    threading.Thread(target=threading.Event().wait).start()
    try:
        asyncio.run(play())
    finally:
        print("cleaned up", flush=True)

bench(["probe"])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_the_middle_of_a_task_leaves_no_traceback(number):
    argv = [sys.executable, "-c", SIGNALLED_IN_A_TASK, str(int(number))]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (130, "cleaned up\n", LINE)
