"""HTTP over a bare socket, for clients that no library would be."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

from tests.fakes.template import MODEL

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
DIALECTS = (CHAT, RESPONSES, MESSAGES)
PROMPT_PATHS = (*DIALECTS, COMPLETIONS, f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens")


def request_for(path, messages=({"role": "user", "content": "hi"},), **fields):
    if path == COMPLETIONS:
        return {"model": MODEL, "prompt": "\n".join(message["content"] for message in messages), **fields}
    if path.startswith(RESPONSES):
        return {"model": MODEL, "input": list(messages), **fields}
    return {"model": MODEL, "messages": list(messages), "max_tokens": 100, **fields}


def head(path, length, *lines):
    framing = "transfer-encoding: chunked" if length is None else f"content-length: {length}"
    lines = [f"POST {path} HTTP/1.1", "host: 127.0.0.1", "content-type: application/json", framing, *lines]
    return "\r\n".join([*lines, "", ""]).encode()


def whole(path, fields, *lines):
    body = json.dumps(fields).encode()
    return head(path, len(body), *lines) + body


def connect(url, sent=b""):
    sock = socket.socket()
    # Or the kernel would read megabytes on its behalf.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)
    sock.settimeout(30)
    sock.connect(("127.0.0.1", urlsplit(url).port))
    sock.sendall(sent)
    return sock


def response_on(sock):
    response = HTTPResponse(sock)
    response.begin()
    return response


def refusal_on(sock, path):
    """The status and code of an error, which must be in the path's dialect."""
    with response_on(sock) as response:
        body = json.load(response)
    assert (body.get("type") == "error") == path.startswith(MESSAGES), body
    return response.status, body["error"]["code"]


def is_closed(sock):
    """Reads to the end."""
    try:
        while sock.recv(2**20):
            pass
    except ConnectionResetError:
        pass
    return True
