"""Refusals, in the shapes and words by which clients recognise vLLM's."""

from typing import Any

from pydantic import ValidationError

_REPORTED_PROBLEMS = 10


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, kind: str = "BadRequestError"
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": status}
        }


def invalid_body(error: ValidationError) -> ApiError:
    problems = [(".".join(map(str, ("body", *item["loc"]))), item["msg"]) for item in error.errors()]
    lines = [f"{len(problems)} validation error{'s' if len(problems) > 1 else ''}:"]
    lines += [f"  {place}: {problem}" for place, problem in problems[:_REPORTED_PROBLEMS]]
    return ApiError("\n".join(lines), problems[0][0], kind="Bad Request")


def unsupported(param: str, what: str | None = None) -> ApiError:
    return ApiError(f"The CPU engine does not support {what or f'`{param}`'}. Use vLLM for that.", param)


def unknown_model(asked: str, served: str) -> ApiError:
    message = f"The model `{asked}` does not exist. Valid aliases: {served}."
    return ApiError(message, "model", 404, "NotFoundError")


def context_overflow(context_tokens: int, size: str, param: str) -> ApiError:
    return ApiError(
        f"This model's maximum context length is {context_tokens} tokens. However, your prompt contains "
        f"{size}, which exceeds this limit even without any output tokens. "
        "Please reduce the length of the input prompt.",
        param,
    )


def engine_failed(status: int = 500) -> ApiError:
    return ApiError("Generation failed; the engine's log has the cause.", None, status, "InternalServerError")
