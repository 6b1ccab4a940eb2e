"""Request bodies. Fields that vLLM does not know are ignored; those that only vLLM honours are refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from serving.cpu.errors import ApiError, unsupported

MAX_CHOICES = 128

# Each field that vLLM acts on and this engine cannot, with the values other than null that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "ec_transfer_params": ({},),
    "echo": (False,),
    "frequency_penalty": (0,),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": ({},),
    "logit_bias": ({},),
    "logprob_token_ids": ([],),
    "min_tokens": (0,),
    "mm_payload": (),
    "presence_penalty": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "response_format": ({"type": "text"},),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_token_offsets": (False,),
    "structured_outputs": (),
    "suffix": (),
    "thinking_token_budget": (),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}

Stop = Annotated[str, Field(min_length=1)]
TokenIds = list[StrictInt]


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude_if=lambda value: value is None)


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionCall(BaseModel):
    name: str
    arguments: str | None = None


class ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Part(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class Message(BaseModel):
    role: str
    content: str | list[Part | str] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None


class Chat(Body):
    """What the chat template reads."""

    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None


class Text(Body):
    prompt: str
    add_special_tokens: bool = True


class Tokens(Body):
    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Body):
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | list[Stop] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: bool | int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=128, pattern=r"^[^@/\\\x00]*$")

    def check(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise unsupported(name)
        # In a completion, a count of 0 still asks for the chosen token's probability.
        if self.logprobs is not None and self.logprobs is not False:
            raise unsupported("logprobs")
        if self.stream_options and not self.stream:
            raise ApiError("`stream_options` needs `stream` to be true.", "stream_options")

    def output_limit(self) -> tuple[str, int | None]:
        """The field that limits the output, and its value."""
        return "max_tokens", self.max_tokens


class ChatRequest(Chat, Generation):
    max_completion_tokens: int | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    def check(self) -> None:
        super().check()
        if self.tool_choice not in (None, "auto", "none"):
            raise unsupported("tool_choice", "a required or named `tool_choice`")

    def output_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super().output_limit()
        return "max_completion_tokens", self.max_completion_tokens


class CompletionRequest(Generation):
    prompt: str | TokenIds | list[str] | list[TokenIds]
    max_tokens: int | None = 16
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        batch: list[str | list[int]] = [item for item in self.prompt if not isinstance(item, int)]
        if len(batch) > MAX_CHOICES:
            raise unsupported("prompt", f"more than {MAX_CHOICES} prompts in a call")
        return batch or [[item for item in self.prompt if isinstance(item, int)]]
