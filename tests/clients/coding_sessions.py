"""Codex and Claude Code, as they ship, search for tools, try the web and read a PDF and an image.

    npm install --prefix DIR @openai/codex @anthropic-ai/claude-code
    python -m tests.clients.coding_sessions DIR [--engine URL] [--sessions NAME...]

Each is told only the base URL, key, model and context, so run this with only loopback (`unshare -n`).
The model follows a script: in a stand-in engine, or held to it in a text-only vLLM with the `hermes` parser.
"""

import argparse
import base64
import json
import tempfile
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.clients.coding_clients import run
from tests.clients.coding_setups import CLIENTS, Server
from tests.clients.steered import Steering
from tests.fakes.engine import FakeEngine
from tests.fakes.template import text_of
from tests.support.gateway import RunningGateway
from tests.support.messages import image

TASK, ERRAND, QUESTION = "Look through the papers.", "Count the pages.", "What is 2+2?"
DONE, COUNTED, ANSWER = "I have looked.", "There is one page.", "It is four."
PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF"


class Session(NamedTuple):
    client: str
    # Codex picks its protocol by the model's name.
    model: str
    # The name and arguments of each call. `WORK` stands for the working folder.
    calls: list[tuple[str, dict]]


_CODEX_READS = [("exec_command", {"cmd": "cat paper.pdf"}), ("view_image", {"path": "WORK/logo.png"})]
SESSIONS = {
    "claude": Session(
        "claude",
        "coder",
        [
            ("Read", {"file_path": "WORK/paper.pdf"}),
            ("Read", {"file_path": "WORK/logo.png"}),
            ("ToolSearch", {"query": "select:WebSearch,CronList", "max_results": 2}),
            ("WebSearch", {"query": "papers"}),
            ("CronList", {}),
        ],
    ),
    "codex": Session("codex", "coder", _CODEX_READS),
    "codex-search": Session(
        "codex", "gpt-5.5", [("tool_search", {"query": "get goal"}), ("goals__get_goal", {}), *_CODEX_READS]
    ),
    "codex-agents": Session(
        "codex",
        "gpt-6-sol",
        [
            ("collaboration__spawn_agent", {"task_name": "pages", "message": ERRAND, "fork_turns": "none"}),
            ("collaboration__wait_agent", {}),
        ],
    ),
}
# What follows each client's first words to go on with its session, and to let its tools run unasked.
_RESUME = {"claude": ["-c"], "codex": ["resume", "--last"]}
_ALLOW = {"claude": ["--allowedTools=Read,WebSearch,CronList"], "codex": []}
_ATTACH = {"claude": ["See @logo.png"], "codex": ["See this.", "--image", "logo.png"]}


class Script:
    def __init__(self, session, work):
        self._calls = json.loads(json.dumps(session.calls).replace("WORK", str(work)))
        # The results of the calls, as the model last read them.
        self.results, self.has_read_errand = [], False

    def __call__(self, body):
        said = "\n".join(text_of(message) for message in body["messages"] if message["role"] == "user")
        self.has_read_errand |= ERRAND in said and TASK not in said
        if QUESTION in said:
            return {"content": ANSWER}
        if TASK not in said or not body.get("tools"):
            return {"content": COUNTED if ERRAND in said else "A title"}
        self.results = [text_of(message) for message in body["messages"] if message["role"] == "tool"]
        if len(self.results) >= len(self._calls):
            return {"content": DONE}
        name, arguments = self._calls[len(self.results)]
        return {"tool_calls": [{"function": {"name": name, "arguments": json.dumps(arguments)}}]}


def play(name, options, folder):
    session, work = SESSIONS[name], folder / "work"
    for each in (work, folder / "home"):
        each.mkdir()
    (work / "paper.pdf").write_bytes(PDF)
    (work / "logo.png").write_bytes(base64.b64decode(image(64, 64)["image_url"]["url"].partition(",")[2]))
    script = Script(session, work)
    with ExitStack() as stack:
        engine = (
            Steering(options.engine, script) if options.engine else FakeEngine(reply=script, text_only=True)
        )
        url = stack.enter_context(engine).url
        card = httpx.get(f"{url}/v1/models").json()["data"][0]
        settings = {"aliases": {session.model: card["id"]}, "health_interval_s": 2}
        gateway = stack.enter_context(RunningGateway([url], folder / "data", **settings)).wait_for_replicas()
        server = Server(gateway.url, card["max_model_len"], model=session.model, is_tuned=False)
        arguments, environment = CLIENTS[session.client].set_up(folder / "home", server)
        argv = [options.npm_dir.resolve() / "node_modules" / ".bin" / session.client, *arguments]
        argv += _ALLOW[session.client]
        output = run([*argv, TASK], folder, environment)
        argv += _RESUME[session.client]
        # The user attaches an image, which is refused. That must not end the session either.
        run([*argv, *_ATTACH[session.client]], folder, environment)
        later = run([*argv, QUESTION], folder, environment)
        rows = [row for row in gateway.rows(kind="client") if row.outcome != "retried"]
    own = [row for row in rows if row.conversation == rows[0].conversation and row.outcome == "ok"]
    return {
        "session": name,
        "outcomes": Counter(row.outcome for row in rows),
        "misses": [f"{row.cause} at {row.place}" for row in rows if row.cause not in (None, "cold")],
        "first_prompt_tokens": own[0].input_tokens if own else None,
        "least_cached": min(
            (round(after.cached_tokens / before.input_tokens, 3) for before, after in pairwise(own)),
            default=None,
        ),
        "last_edits": rows[-1].edits,
        "results": [result[:160] for result in script.results],
        "sub_agent_read_its_task": script.has_read_errand,
        "failure": None if DONE in output and ANSWER in later else output[-400:] + later[-400:],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("npm_dir", type=Path, help="where the clients are installed")
    parser.add_argument("--engine", help="the URL of a vLLM, in the place of the stand-in")
    parser.add_argument("--sessions", nargs="+", choices=SESSIONS, default=list(SESSIONS))
    options = parser.parse_args()
    for name in options.sessions:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(play(name, options, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
