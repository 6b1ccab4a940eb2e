"""A request that goes on as it came: embeddings, reranking, tokenizing and the like."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.protocol.errors import invalid, too_large
from gateway.protocol.jsontext import NULL
from gateway.protocol.model_tasks import PASSTHROUGH_PATHS, Task
from gateway.protocol.reading import read, read_options
from gateway.protocol.request import refuse_engine_fields, split_fields

# OpenAI's limit.
MAX_INPUTS = 2048
# The model runs once for each entry of one of these, in the spellings of OpenAI, Cohere, Jina and vLLM.
_INPUTS = ("input", "documents", "texts", "messages", "images", "inputs", "items", "data_2", "text_2", "data")
# And reads one of these beside each.
_QUERIES = ("query", "queries", "data_1", "text_1")
_TOKEN_IDS = re.compile(rb"\[(?P<nested>[\s\[\],]*?\[)?\s*[-\d]")
_HAS_OBJECT = re.compile(rb"\[\s*\{")
_BYTES_PER_TOKEN = 3


class _Options(Struct):
    model: Annotated[str, Meta(min_length=1, max_length=1024)]
    # A reply repeats it ahead of its usage, which is sought only near the reply's ends.
    request_id: Annotated[str, Meta(max_length=256)] | None = None


class Passthrough(Struct, frozen=True):
    path: str
    task: Task
    fields: Mapping[str, Raw]
    # As the client names it.
    model: str
    input_field: str = "prompt"
    inputs: int = 0
    # An estimate of what the model reads for all of them.
    tokens: int = 0
    has_token_ids: bool = False

    def check_token_ids(self) -> None:
        """OpenAI's clients mean tiktoken's ids, which another model reads as other words, with no error."""
        if (
            self.has_token_ids
            and self.task == "embed"
            and self.fields.get("add_special_tokens") != Raw(b"false")
        ):
            raise invalid(
                self.input_field,
                f"`{self.input_field}` holds token ids. If they are OpenAI's, `{self.model}` would read "
                "them as other words, so send text: in LangChain, give OpenAIEmbeddings "
                "`check_embedding_ctx_length=False`. If they are this model's own, with its special tokens, "
                "say so with `add_special_tokens: false`.",
            )


def decode_passthrough(path: str, body: bytes, allowed_fields: Collection[str]) -> Passthrough:
    task = PASSTHROUGH_PATHS[path]
    # Cohere's SDK sends null for an option that is not set, which vLLM refuses.
    fields = {name: raw for name, raw in split_fields(body).items() if raw != NULL}
    # It is how a client of a pooling model asks for a long input to be cut.
    refuse_engine_fields(fields, (*allowed_fields, "truncate_prompt_tokens"))
    model = read_options(fields, _Options).model
    given = [name for name in _INPUTS if name in fields]
    if task == "tokenize" or not given:
        return Passthrough(path, task, fields, model)
    ids = _TOKEN_IDS.match(fields[given[0]])
    inputs = 1 if ids and not ids["nested"] else max(_entries(fields, name) for name in given)
    if task == "rerank" and _HAS_OBJECT.match(fields.get("documents", NULL)) and "rank_fields" not in fields:
        documents = read(fields["documents"], list[Raw], "documents")
        fields["documents"] = Raw(msgspec.json.encode(list(map(_as_text, documents))))
    size_bytes = sum(len(fields[name]) for name in given)
    for name in fields.keys() & _QUERIES:
        size_bytes += len(fields[name]) * inputs // _entries(fields, name)
    return Passthrough(
        path, task, fields, model, given[0], inputs, size_bytes // _BYTES_PER_TOKEN + 1, bool(ids)
    )


def _as_text(document: Raw) -> Raw:
    """Jina and Cohere's first API take `{"text": ...}` too, and vLLM does not."""
    fields = read(document, dict[str, Raw], "documents") if memoryview(document)[0] == ord("{") else {}
    return document if fields.keys() & {"content", "image"} else fields.get("text", document)


def _entries(fields: Mapping[str, Raw], name: str) -> int:
    if memoryview(fields[name])[0] != ord("["):
        return 1
    if (count := len(read(fields[name], list[Raw], name))) > MAX_INPUTS:
        raise too_large(f"`{name}` has {count:,} entries, over the limit of {MAX_INPUTS:,}.", name)
    return max(1, count)
