"""What a model can be asked to do, and at which paths. A model that does not generate is a pooling model."""

from collections.abc import Collection
from typing import Literal

from gateway.protocol.errors import ApiError

Task = Literal["generate", "embed", "rerank", "score", "classify", "pooling", "tokenize"]

# A vLLM that has a task has its first path.
TASK_PATHS: dict[Task, tuple[str, ...]] = {
    "generate": ("/v1/chat/completions",),
    "embed": ("/v1/embeddings", "/v2/embed"),
    "rerank": ("/v1/rerank", "/v2/rerank", "/rerank"),
    "score": ("/score", "/v1/score"),
    "classify": ("/classify",),
    "pooling": ("/pooling",),
    "tokenize": ("/tokenize", "/detokenize"),
}
# It stands for tasks that are not known, since no real engine has them all.
ANY_TASK = frozenset(TASK_PATHS)
# The paths whose calls go to a server as they came, with no conversation and no policy.
PASSTHROUGH_PATHS: dict[str, Task] = {
    path: task for task, paths in TASK_PATHS.items() if task != "generate" for path in paths
}
# The least request that makes a pooling model run.
SAMPLES: dict[Task, dict[str, object]] = {
    "embed": {"input": "a"},
    "classify": {"input": "a"},
    "pooling": {"input": "a"},
    "rerank": {"query": "a", "documents": ["a"]},
    "score": {"queries": "a", "documents": ["a"]},
}
WRONG_KIND = "wrong_model_kind"

_VERBS: dict[Task, str] = {
    "generate": "generate text",
    "embed": "give embeddings",
    "pooling": "give pooled outputs",
}


def in_order(tasks: Collection[Task]) -> list[Task]:
    return [task for task in TASK_PATHS if task in tasks]


def sample_task(tasks: Collection[Task]) -> Task | None:
    """The task by which to try a pooling model."""
    return next((task for task in SAMPLES if task in tasks), None)


def wrong_kind(name: str, asked: Task, tasks: Collection[Task], others: Collection[str]) -> ApiError:
    """`others` are the caller's models that have the task."""
    paths = ", ".join(TASK_PATHS[task][0] for task in in_order(tasks))
    message = (
        f"The model `{name}` does not {_VERBS.get(asked, asked)}. It is served at paths such as {paths}. "
    )
    message += f"Use one of: {', '.join(others)}." if others else "No model that you may use does."
    return ApiError(400, message, code=WRONG_KIND, param="model")
