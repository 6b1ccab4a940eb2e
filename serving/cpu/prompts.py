"""From a request to the token ids that the model reads, and the room left for its answer."""

import inspect
import re
from typing import Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend

from serving.cpu.errors import ApiError, context_overflow
from serving.cpu.messages import template_messages
from serving.cpu.schema import Chat


class Prompts:
    def __init__(self, tokenizer: TokenizersBackend, context_tokens: int, vocabulary_size: int) -> None:
        self.context_tokens = context_tokens
        self.codec: Tokenizer = tokenizer.backend_tokenizer
        self.codec.no_truncation()
        self.codec.no_padding()
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._context_chars = context_tokens * max(map(len, tokenizer.get_vocab()))
        self._has_developer_role = bool(re.search(r"""["']developer["']""", str(tokenizer.chat_template)))
        self._reserved_names = set(inspect.signature(tokenizer.apply_chat_template).parameters)

    def render(self, chat: Chat) -> str:
        variables: dict[str, Any] = {}
        if effort := chat.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= chat.chat_template_kwargs or {}
        if reserved := sorted(self._reserved_names & variables.keys()):
            raise ApiError(f"`chat_template_kwargs` cannot set `{reserved[0]}`.", "chat_template_kwargs")
        messages = template_messages(chat.messages, self._has_developer_role)
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=[tool.model_dump() for tool in chat.tools] if chat.tools else None,
                    add_generation_prompt=chat.add_generation_prompt,
                    continue_final_message=chat.continue_final_message,
                    tokenize=False,
                    **variables,
                )
            )
        except Exception as error:
            # A template is a program, and may raise anything at input that it dislikes.
            raise ApiError(f"The chat template refused the request: {error}", "messages") from error

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL, so generation goes on meanwhile.
        [encoding] = self.codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def admit(self, prompt: str | list[int], add_special_tokens: bool) -> list[int]:
        """The prompt's ids, if the model can read them."""
        if isinstance(prompt, str):
            if len(prompt) > self._context_chars:
                raise context_overflow(self.context_tokens, f"{len(prompt)} characters", "input_text")
            prompt = self.encode(prompt, add_special_tokens)
        if not prompt:
            raise ApiError("The prompt cannot be empty.", "prompt")
        if len(prompt) > self.context_tokens:
            raise context_overflow(self.context_tokens, f"{len(prompt)} input tokens", "input_tokens")
        for token_id in (min(prompt), max(prompt)):
            if not 0 <= token_id < self._vocabulary_size:
                raise ApiError(f"Token id {token_id} is out of vocabulary.", "prompt")
        return prompt


def output_tokens(field: str, asked_tokens: int | None, prompt_tokens: int, context_tokens: int) -> int:
    """The most tokens to generate: what was asked for, clamped to what the prompt leaves of the context."""
    if asked_tokens is not None and asked_tokens > context_tokens:
        raise ApiError(
            f"{field}={asked_tokens} cannot be greater than max_model_len={context_tokens}.", field
        )
    room_tokens = context_tokens - prompt_tokens
    tokens = room_tokens if asked_tokens is None else min(asked_tokens, room_tokens)
    if tokens < 1:
        raise ApiError(f"max_tokens must be at least 1, got {tokens}.", "max_tokens")
    return tokens
