"""An answer's blocks as output items, and as the events that build them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from gateway.protocol.answer import Block, BlockEvent, Tokens
from gateway.protocol.chat import Json, present
from gateway.protocol.responses.tools import INPUT
from gateway.protocol.tools import Tool

ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
_CALL_KINDS = {"function": "function_call", "custom": "custom_tool_call", "tool_search": "tool_search_call"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})([0-9a-f]{4,8})")
# For each kind of item, the name of its events and the field that holds its whole text in the last.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


def origin_of(item_id: str) -> tuple[str, int] | None:
    """An output item's id holds its response's id and its place there, so no table of items is needed."""
    match = _ITEM_ID.fullmatch(item_id)
    return (f"resp_{match[1]}", int(match[2], 16)) if match else None


def usage(tokens: Tokens) -> Json:
    return {
        "input_tokens": tokens.input,
        "input_tokens_details": {"cached_tokens": tokens.cached or 0, "cache_write_tokens": tokens.written},
        "output_tokens": tokens.output,
        "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "total_tokens": tokens.input + tokens.output,
    }


@dataclass(frozen=True, slots=True)
class Output:
    request_id: str
    # By the name that the model sees.
    tools: Mapping[str, Tool]

    def item(self, block: Block, is_done: bool = True) -> Json:
        kind = self._kind(block)
        text = self._text(block, kind) if is_done else ""
        status = "in_progress" if not is_done else "incomplete" if block.is_cut else "completed"
        item: Json = {"id": self._id(block, kind), "type": kind, "status": status}
        content = [_part(block, text)] if is_done else []
        if kind == "message":
            return item | {"role": "assistant", "content": content}
        if kind == "reasoning":
            signed = {"encrypted_content": block.signature} if is_done and block.signature else {}
            return item | {"summary": [], "content": content, **signed}
        if kind == "tool_search_call":
            arguments = msgspec.Raw(text) if is_done and block.is_object else {}
            return item | {"call_id": block.call_id, "execution": "client", "arguments": arguments}
        tool = self.tools.get(block.name)
        name, namespace = (tool.own_name, tool.namespace) if tool else (block.name, None)
        call = {"call_id": block.call_id, "name": name, "namespace": namespace}
        return item | present(call) | {_STREAMS[kind][1]: text}

    def events(self, step: BlockEvent) -> Iterator[Json]:
        block, kind = step.block, self._kind(step.block)
        # No event tells of a search's arguments until they are whole.
        if kind == "tool_search_call":
            if step.what != "grow":
                is_done = step.what != "open"
                name = f"response.output_item.{'done' if is_done else 'added'}"
                yield {"type": name, "output_index": block.index, "item": self.item(block, is_done)}
            return
        stream, whole_field = _STREAMS[kind]
        at, has_part = {"output_index": block.index}, block.kind != "call"
        place: Json = {**at, "item_id": self._id(block, kind)} | ({"content_index": 0} if has_part else {})
        within = place | {"logprobs": []} if kind == "message" else place
        if step.what == "open":
            yield {"type": "response.output_item.added", **at, "item": self.item(block, is_done=False)}
            if has_part:
                yield {"type": "response.content_part.added", **place, "part": _part(block, "")}
        elif step.what == "grow":
            # A custom tool's input is a string inside the arguments, and is told once they are whole.
            if kind != "custom_tool_call":
                yield {"type": f"{stream}.delta", **within, "delta": step.text}
        else:
            text = self._text(block, kind)
            if kind == "custom_tool_call" or not block.pieces:
                yield {"type": f"{stream}.delta", **within, "delta": text}
            yield {"type": f"{stream}.done", **within, whole_field: text}
            if has_part:
                yield {"type": "response.content_part.done", **place, "part": _part(block, text)}
            yield {"type": "response.output_item.done", **at, "item": self.item(block)}

    def _kind(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return _CALL_KINDS[self.tools[block.name].kind] if block.name in self.tools else "function_call"

    def _id(self, block: Block, kind: str) -> str:
        return f"{ID_PREFIXES[kind]}_{self.request_id}{block.index:04x}"

    def _text(self, block: Block, kind: str) -> str:
        if kind == "custom_tool_call" and block.is_object:
            text = msgspec.json.decode(block.text, type=dict[str, msgspec.Raw]).get(INPUT)
            if text and bytes(text).startswith(b'"'):
                return msgspec.json.decode(text, type=str)
        return block.text or ("{}" if kind == "function_call" and not block.is_cut else "")


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
