"""Find a vLLM's tasks. Its list of models does not give them, but it has only its model's routes."""

import asyncio

import httpx

from gateway.protocol.model_tasks import ANY_TASK, TASK_PATHS, Task


async def probe_tasks(http: httpx.AsyncClient, server_url: str) -> frozenset[Task]:
    """A GET runs nothing, and gets 405 where there is a route. Raises `httpx.RequestError` if it is away."""
    paths = {task: paths[0] for task, paths in TASK_PATHS.items() if task != "tokenize"}
    responses = await asyncio.gather(*(http.get(server_url + path) for path in paths.values()))
    found = {task for task, response in zip(paths, responses, strict=True) if response.status_code != 404}
    # A proxy may answer 404 to every method that it does not expect.
    return frozenset({*found, "tokenize"}) if found else ANY_TASK
