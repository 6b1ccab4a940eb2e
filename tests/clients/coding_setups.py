"""How each coding client is set up for a gateway, as in docs/clients.md, and how its model reads a file."""

import json
from collections.abc import Callable
from typing import NamedTuple

ALIAS, KEY, OUTPUT_TOKENS = "coder", "any-key", 8192


class Server(NamedTuple):
    """What a client is told."""

    url: str
    context_tokens: int | None
    # Whether opencode leaves out `truncation`, as the others always do.
    allows_cuts: bool = False
    model: str = ALIAS
    # False leaves out all but the base URL, the key, the model and the context.
    is_tuned: bool = True


class CodingClient(NamedTuple):
    # From a home folder and a `Server`: its arguments and environment.
    set_up: Callable
    # From a path: the name and arguments of the tool call that reads it.
    read: Callable
    # What only its request for a summary says.
    compaction_words: str


def _codex(home, server):
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false"
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"""
model = "{server.model}"
model_provider = "warmline"
{f"model_context_window = {server.context_tokens}" if server.context_tokens else ""}
{quiet if server.is_tuned else ""}

[model_providers.warmline]
name = "Warmline"
base_url = "{server.url}/v1"
env_key = "CODEX_GATEWAY_KEY"
""")
    return ["exec", "--skip-git-repo-check"], {"CODEX_GATEWAY_KEY": KEY}


def _opencode(home, server):
    model = {} if server.allows_cuts else {"options": {"truncation": "disabled"}}
    if server.context_tokens:
        model["limit"] = {"context": server.context_tokens, "output": OUTPUT_TOKENS}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": "{env:GATEWAY_KEY}"},
        "models": {ALIAS: model},
    }
    config = {"model": f"warmline/{ALIAS}", "provider": {"warmline": provider}}
    (home / ".config" / "opencode").mkdir(parents=True)
    (home / ".config" / "opencode" / "opencode.json").write_text(json.dumps(config))
    quiet = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
    return ["run"], {"GATEWAY_KEY": KEY} | {f"OPENCODE_DISABLE_{name}": "1" for name in quiet}


def _claude(home, server):
    environment = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": server.model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": server.model,
    }
    if server.is_tuned:
        environment["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(OUTPUT_TOKENS)
        environment["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    if server.context_tokens:
        environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(server.context_tokens)
    return ["-p"], environment


CLIENTS = {
    "codex": CodingClient(
        _codex,
        lambda path: ("exec_command", {"cmd": f"cat src/{path.name}"}),
        "CONTEXT CHECKPOINT COMPACTION",
    ),
    "opencode": CodingClient(
        _opencode, lambda path: ("read", {"filePath": str(path)}), "Here is the conversation so far:"
    ),
    "claude": CodingClient(
        _claude, lambda path: ("Read", {"file_path": str(path)}), "create a detailed summary of"
    ),
}
