"""OpenAI's replies, under the name that the gateway serves the model by."""

import msgspec

from gateway.protocol.jsontext import NULL, decode_fields
from gateway.protocol.sse import DONE
from gateway.upstream.providers.failures import error_of, problem_in


class FromOpenAI:
    def __init__(self, name: str) -> None:
        self._name = name

    def whole(self, body: bytes) -> bytes:
        fields = decode_fields(body)
        if fields.get("error", NULL) != NULL:
            raise error_of(problem_in(body))
        return msgspec.json.encode({**fields, "model": self._name})

    def chunks(self, data: bytes) -> list[bytes]:
        return [data if data == DONE else self.whole(data)]
