"""Load a model's tokenizer."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import fastokens
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from gateway.prompt.tokens import ESTIMATE, Tokenizer
from gateway.tasks import TaskSet

log = logging.getLogger(__name__)

_FILE = "tokenizer.json"
FIRST_RETRY_S, _LONGEST_RETRY_S = 2.0, 300.0


class NoTokenizer(Exception):
    pass


@cache
def load_tokenizer(source: str) -> Tokenizer:
    """From a folder, a hub name, or the name of a model that uses one of tiktoken's encodings."""
    causes = []
    for load in (_own, _tiktoken):
        try:
            return load(source)
        # The hub, tokenizers and tiktoken share no narrower class.
        except Exception as error:
            causes.append(str(error).strip().partition("\n")[0])
    raise NoTokenizer(f"no tokenizer could be loaded for {source}: {causes[0]}")


def tokenizer_or_estimate(source: str) -> Tokenizer:
    try:
        return load_tokenizer(source)
    except NoTokenizer as error:
        log.warning("estimating three bytes a token until a tokenizer loads (see --tokenizer), as %s", error)
        return ESTIMATE


class Tokenizers:
    """By source. One that failed to load is tried again in the background, less and less often."""

    def __init__(self) -> None:
        self._tokenizers: dict[str, Tokenizer] = {}
        self._retries = TaskSet()

    async def get(self, source: str) -> Tokenizer:
        """Only the first try is waited for."""
        if source not in self._tokenizers:
            self._tokenizers[source] = await asyncio.to_thread(tokenizer_or_estimate, source)
            self._retries.start(self._keep_trying(source))
        return self._tokenizers[source]

    async def _keep_trying(self, source: str) -> None:
        pause_s = FIRST_RETRY_S
        while self._tokenizers[source] is ESTIMATE:
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S)
            with suppress(NoTokenizer):
                self._tokenizers[source] = await asyncio.to_thread(load_tokenizer, source)


def load_encoder(source: str) -> Callable[[str], list[int]]:
    """Gives the ids that `load_tokenizer` counts."""
    if load_tokenizer(source).name != source:
        return _encoding(source).encode_ordinary
    encode = _encoder(source)
    return lambda text: list(encode(text).ids)


def _own(source: str) -> Tokenizer:
    encode = _encoder(source)
    return Tokenizer(source, lambda text: len(encode(text)))


@cache
def _encoder(source: str) -> Callable[[str], Any]:
    if Path(source).is_dir() or Path(source).is_absolute():
        path = str(Path(source, _FILE))
    else:
        # The local copy first: a host with no route to the hub must not wait for it.
        cached = try_to_load_from_cache(source, _FILE)
        path = cached if isinstance(cached, str) else hf_hub_download(source, _FILE)
    return (_encoder_beside_an_engine if tokenizers.__version__ < "1" else _compiled_encoder)(path)


def _compiled_encoder(path: str) -> Callable[[str], Any]:
    tokenizer: Any = tokenizers.Tokenizer.from_file(path)
    return partial(tokenizer.compile().encode, add_special_tokens=False, padding=None, truncation=None)


def _encoder_beside_an_engine(path: str) -> Callable[[str], Any]:
    """Engines keep `tokenizers` at 0.x, which is 4 to 50 times slower than fastokens. That takes only BPE."""
    try:
        tokenizer: Any = fastokens.Tokenizer.from_file(path)
        encode = tokenizer.encode
    except ValueError:
        tokenizer = tokenizers.Tokenizer.from_file(path)
        # The batch call releases the GIL.
        encode = lambda text, **options: tokenizer.encode_batch_fast([text], **options)[0]  # noqa: E731
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return partial(encode, add_special_tokens=False)


def _encoding(source: str) -> tiktoken.Encoding:
    return tiktoken.encoding_for_model(Path(source).name.lower())


def _tiktoken(source: str) -> Tokenizer:
    encoding = _encoding(source)
    return Tokenizer(f"tiktoken:{encoding.name}", lambda text: len(encoding.encode_ordinary(text)))
