"""Codex, opencode and Claude Code read files through a real gateway, from an engine that follows a script.

npm install --prefix DIR @openai/codex opencode-ai @anthropic-ai/claude-code
python -m tests.clients.coding_clients DIR [--context TOKENS] [--untold]

The clients' own traffic is turned off. To be sure, run this where there is only loopback (`unshare -n`).
"""

import argparse
import json
import os
import random
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.clients.coding_setups import ALIAS, CLIENTS, Server
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL, encode, text_of
from tests.support.gateway import RunningGateway

TASK = "Read every file in src, one after another."
DONE = "I have read all of the files."
SUMMARY = "<summary>The task is to read every file in src in order. Go on with the next one.</summary>"
TIMEOUT_S = 300
_WORDS = [
    "order",
    "price",
    "total",
    "customer",
    "invoice",
    "account",
    "amount",
    "discount",
    "shipment",
    "rate",
]


def write_files(folder, count, tokens):
    """Seeded source files of this many tokens each, and their lines, of which no two are the same."""
    rng, files = random.Random(0), {}
    folder.mkdir(parents=True)
    for number in range(count):
        lines, size = [], 0
        while size < tokens:
            name, *terms = ("_".join(rng.sample(_WORDS, 2)) for _ in range(4))
            lines.append(
                f"{name} = calculate({', '.join(terms)})  # Step {number}.{len(lines)} of the report."
            )
            size += len(encode(lines[-1])) + 1
        path = folder / f"part_{number:02}.py"
        path.write_text("\n".join(lines) + "\n")
        files[path] = lines
    return files


class Reader:
    """The model: it asks for each file once, and writes a summary when the client asks for one."""

    def __init__(self, client, files, at_once):
        self._client, self._files, self._unasked, self._at_once = client, files, list(files), at_once
        self.read, self.compactions = set(), 0

    def __call__(self, body):
        texts = [text_of(message) for message in body["messages"]]
        prompt = "\n".join(texts)
        self.read |= {
            path
            for path, lines in self._files.items()
            if path not in self.read and all(line in prompt for line in lines)
        }
        if any(self._client.compaction_words in text for text in texts[-2:]):
            self.compactions += 1
            return SUMMARY
        if not body.get("tools"):
            return "A title"
        if not self._unasked:
            return DONE
        asked, self._unasked = self._unasked[: self._at_once], self._unasked[self._at_once :]
        calls = [{"name": name, "arguments": json.dumps(of)} for name, of in map(self._client.read, asked)]
        return {"tool_calls": [{"function": call} for call in calls]}


def run(argv, folder, environment):
    """A client's output. Nothing of the caller's environment reaches it but `PATH`."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder / "home")} | environment
    with (folder / "output").open("w+") as output:
        process = subprocess.Popen(
            argv,
            cwd=folder / "work",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return output.read()


def measure(name, policy, options, folder):
    client = CLIENTS[name]
    (folder / "home").mkdir()
    files = write_files(folder / "work" / "src", options.files, options.file_tokens)
    reader = Reader(client, files, options.at_once)
    with (
        FakeEngine(options.context, reply=reader) as engine,
        RunningGateway([engine.url], folder / "data", policy=policy, aliases={ALIAS: MODEL}) as gateway,
    ):
        gateway.wait_for_replicas()
        server = Server(gateway.url, None if options.untold else options.context, options.allow_cuts)
        arguments, environment = client.set_up(folder / "home", server)
        program = options.npm_dir.resolve() / "node_modules" / ".bin" / name
        version = run([program, "--version"], folder, environment).splitlines()[-1]
        output = run([program, *arguments, TASK], folder, environment)
        rows = [row for row in gateway.rows(kind="client") if row.outcome != "retried"]
    prompts = [
        call.prompt_tokens for call in engine.received if call.body.get("tools") and call.prompt_tokens
    ]
    return {
        "client": name,
        "version": version,
        "policy": policy,
        "files_read": len(reader.read),
        "compactions": reader.compactions,
        "overflow_errors": sum(row.outcome == "context_length_exceeded" for row in rows),
        # The most that any one prompt lost, since each call repeats the removals of the one before.
        "removed_tokens": max((row.capped_tokens + row.cut_tokens for row in rows), default=0),
        "first_prompt_tokens": prompts[0] if prompts else None,
        "largest_prompt_tokens": max(prompts, default=None),
        "failure": None if DONE in output else output[-400:],
    }


def parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("npm_dir", type=Path, help="where the clients are installed")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--policies", nargs="+", default=["default", "stable"])
    parser.add_argument("--context", type=int, default=65_536, help="the engine's, in tokens")
    parser.add_argument("--untold", action="store_true", help="tell the clients no context")
    parser.add_argument("--allow-cuts", action="store_true", help="let opencode send no `truncation`")
    parser.add_argument("--files", type=int, default=30)
    parser.add_argument("--at-once", type=int, default=1, help="the files that one round reads")
    # Codex shortens a result of over 10,000 bytes by itself.
    parser.add_argument("--file-tokens", type=int, default=3000)
    return parser


def main():
    options = parser().parse_args()
    for name in options.clients:
        for policy in options.policies:
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(measure(name, policy, options, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
