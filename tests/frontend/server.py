"""vLLM's own API server, for several models at once, over an engine that says what it is told to.

It runs under vLLM's Python: `server.py FILE`, where the file lists each server's arguments to `vllm serve`.
"""

import asyncio
import json
import os
import re
import sys
import time
from collections import deque
from copy import deepcopy
from itertools import takewhile
from pathlib import Path

import uvicorn
from fastapi import Request
from vllm.platforms.cpu import CpuPlatform

# It asks for kernels, which nothing here runs.
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)

from vllm import AsyncEngineArgs  # noqa: E402
from vllm.config import VllmConfig  # noqa: E402
from vllm.entrypoints.common import cli_args  # noqa: E402
from vllm.entrypoints.launchers.api_server.app_state import init_app_state  # noqa: E402
from vllm.entrypoints.launchers.app import build_app  # noqa: E402
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding  # noqa: E402
from vllm.outputs import CompletionOutput, RequestOutput  # noqa: E402
from vllm.renderers import renderer_from_config  # noqa: E402
from vllm.sampling_params import RequestOutputKind  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402


class ScriptedEngine:
    errored, input_processor = False, None

    def __init__(self, config):
        self.vllm_config, self.model_config = config, config.model_config
        self.renderer = renderer_from_config(config)
        self.is_harmony = config.model_config.hf_config.model_type == "gpt_oss"
        self.script, self.prompts, self.cached_ids = deque(), [], []

    def check_admission(self, n):
        pass

    async def check_health(self):
        pass

    async def do_log_stats(self):
        pass

    def encode(self, text):
        if self.is_harmony:
            return get_encoding().encode(text, allowed_special="all")
        tokenizer = self.renderer.tokenizer
        if not self.renderer.is_mistral_tokenizer:
            return tokenizer.encode(text, add_special_tokens=False)
        # Mistral's tokenizer reads no control token from text.
        return [
            token
            for index, piece in enumerate(re.split(r"(\[/?[A-Z_]+\])", text))
            for token in (
                [tokenizer.tokenizer.get_special_token(piece)]
                if index % 2
                else tokenizer.encode(piece, add_special_tokens=False)
            )
        ]

    def decode(self, ids):
        if self.is_harmony:
            return get_encoding().decode(ids)
        return self.renderer.tokenizer.decode(ids, skip_special_tokens=False)

    async def generate(self, prompt, params, request_id, **_):
        prompt_ids = prompt["prompt_token_ids"]
        self.prompts.append(prompt_ids)
        # Its cache holds the latest prompt.
        pairs = zip(self.cached_ids, prompt_ids[:-1], strict=False)
        cached_tokens = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        self.cached_ids = prompt_ids
        plain = "<|channel|>final<|message|>Done." if self.is_harmony else "Done."
        whole = self.encode(self.script.popleft() if self.script else plain)
        ids = whole[: params.max_tokens]
        steps = [[token] for token in ids] if params.output_kind is RequestOutputKind.DELTA else [ids]
        for count, step in enumerate(steps, 1):
            why = None if count < len(steps) else "stop" if ids == whole else "length"
            output = CompletionOutput(0, self.decode(step), step, None, None, finish_reason=why)
            yield RequestOutput(
                request_id, None, prompt_ids, None, [output], bool(why), num_cached_tokens=cached_tokens
            )
            await asyncio.sleep(0)


async def server_for(parser, words):
    # The parser's defaults are shared, and vLLM writes to them.
    args = deepcopy(parser.parse_args(words))
    args.model = args.model_tag
    cli_args.validate_parsed_serve_args(args)
    engine_args = AsyncEngineArgs.from_cli_args(args)
    config = VllmConfig(
        model_config=engine_args.create_model_config(),
        structured_outputs_config=engine_args.create_structured_outputs_config(),
    )
    engine = ScriptedEngine(config)
    app = build_app(args, ("generate",), config.model_config)
    await init_app_state(engine, app.state, args, ("generate",))

    chat, options = app.state.openai_serving_chat, []
    answer = chat.create_chat_completion

    async def noted(request, *more):
        options.append(request.stream_options)
        return await answer(request, *more)

    chat.create_chat_completion = noted
    app.post("/last_stream_options")(lambda: options[-1])

    @app.post("/script")
    async def script(request: Request):
        """Set the next outputs, and give the prompts since the last time."""
        prompts = [engine.decode(ids) for ids in engine.prompts]
        engine.script, engine.prompts = deque(await request.json()), []
        return prompts

    if engine.is_harmony:
        # The real model's tokenizer has Harmony's vocabulary, and the small one that stands for it has not.
        @app.post("/detokenize")
        async def detokenize(request: Request):
            return {"prompt": engine.decode((await request.json())["tokens"])}

        app.router.routes.insert(0, app.router.routes.pop())

    @app.post("/time_zone")
    async def time_zone(request: Request):
        """For every server of the process."""
        os.environ["TZ"] = await request.json()
        time.tzset()

    return uvicorn.Server(uvicorn.Config(app, args.host, args.port, log_level="warning", lifespan="off"))


async def main(commands):
    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    servers = [await server_for(parser, words) for words in commands]
    await asyncio.gather(*(server.serve() for server in servers))


if __name__ == "__main__":
    asyncio.run(main(json.loads(Path(sys.argv[1]).read_text())))
