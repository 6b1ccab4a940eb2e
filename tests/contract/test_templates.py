"""The traits and the placing of later instructions, under Jinja templates that vLLM itself renders."""

import asyncio
import random
from dataclasses import dataclass, field

import httpx
import pytest

from gateway.prompt.template import TemplateCapabilities
from gateway.upstream.replicas.rendering import Renderer
from gateway.upstream.replicas.template_probes import probe_template
from tests.contract.client import BLOCK_TOKENS, CHAT, MODEL, cached_tokens, fresh_salt
from tests.support.instructions import conversation, in_order, placed
from tests.support.messages import extends, requests_in

FRAME = """
{%- set seen = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- set later = m.role == 'system' and not loop.first %}
  {%- set in_turn = m.role == 'assistant' and loop.index0 > seen.question %}
  {%- if SHOWN %}
    {{- '<|im_start|>' ~ m.role ~ '\\n' }}BEFORE{{ m.content }}
    {%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
REJECT = """{% if later or (m.role == 'user' and not loop.first and loop.previtem.role == 'user') %}
{{- raise_exception('Roles must alternate') }}{% endif %}"""


def jinja(shown="true", before=""):
    return FRAME.replace("SHOWN", shown).replace("BEFORE", before)


def hoisted(condition):
    systems = "{% for s in messages if s.role == 'system' %}{{ s.content }}{% endfor %}"
    return jinja("m.role != 'system'", f"{{% if {condition} %}}{systems}{{% endif %}}")


NEITHER = TemplateCapabilities(False, False)
TEMPLATES = {
    "names_developer": (
        jinja("m.role in ['system', 'developer', 'user', 'assistant', 'tool']"),
        TemplateCapabilities(),
    ),
    "no_developer": (jinja(), TemplateCapabilities(True, False)),
    "drops": (jinja("not later"), NEITHER),
    "rejects": (jinja(before=REJECT), NEITHER),
    "hoists": (hoisted("m is sameas (messages | rejectattr('role', 'eq', 'system') | first)"), NEITHER),
    "moves": (hoisted("loop.index0 == seen.question"), TemplateCapabilities(False, False, "question")),
    "rewrites_tool_loop": (
        jinja(before=REJECT + "{% if in_turn %}<think>{{ m.reasoning }}</think>{% endif %}"),
        TemplateCapabilities(False, False, "tool_loop"),
    ),
    "strips_reasoning": (
        jinja(before="{% if in_turn and m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"),
        TemplateCapabilities(True, False, "reasoning"),
    ),
}
APPEND_ONLY = [kind for kind, (_, traits) in TEMPLATES.items() if not traits.rewrites]


@dataclass(frozen=True)
class TemplateRenderer(Renderer):
    template: str = field(kw_only=True)

    async def ids(self, messages, **fields):
        return await super().ids(messages, chat_template=self.template, **fields)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_traits(vllm, kind):
    template, traits = TEMPLATES[kind]

    async def probe():
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            url = str(vllm.base_url).rstrip("/")
            return await probe_template(TemplateRenderer(http, url, MODEL, template=template))

    assert asyncio.run(probe()) == traits


@pytest.mark.parametrize("kind", APPEND_ONLY)
def test_placed_instructions_are_read_in_order_and_the_tokens_only_grow(vllm, kind):
    template, traits = TEMPLATES[kind]
    for seed in range(10):
        before = []
        for request in requests_in(conversation(random.Random(seed))):
            ids = vllm.tokenize(messages=placed(request, traits)[0], chat_template=template)["tokens"]
            assert extends(ids, before)
            assert in_order(request, vllm.post("/detokenize", json={"tokens": ids}).json()["prompt"])
            before = ids


@pytest.mark.parametrize("kind", ["no_developer", "hoists"])
def test_placing_keeps_the_cache_that_the_template_would_lose(vllm, kind):
    template, traits = TEMPLATES[kind]

    def lost_tokens(prompts):
        fields = {"chat_template": template, "cache_salt": fresh_salt(), "max_tokens": 1}
        usages = [vllm.call(CHAT, messages=prompt, **fields)["usage"] for prompt in prompts]
        left = [usage["prompt_tokens"] // BLOCK_TOKENS * BLOCK_TOKENS for usage in usages[:-1]]
        return sum(left) - sum(map(cached_tokens, usages[1:]))

    requests = requests_in(conversation(random.Random(1)))
    assert lost_tokens(requests) > 0
    assert lost_tokens([placed(request, traits)[0] for request in requests]) == 0
