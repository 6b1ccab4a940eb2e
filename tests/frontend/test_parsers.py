"""The launcher's parsers, against vLLM's recipes, its registries and its real parsing."""

import ast
import asyncio
import re
from itertools import pairwise

import httpx
import pytest
import yaml

from gateway.upstream.replicas.health import ModelCard
from gateway.upstream.replicas.rendering import Renderer
from serving import families
from serving.doctor.tool_calls import check_tool_call
from serving.families import parsers_for
from serving.progress import Progress
from serving.vllm_flags import takes
from serving.vllm_help import offered_reasoning_parsers
from tests.frontend.models import CONTEXT_TOKENS, MODELS

TOOL, REASONING = "--tool-call-parser", "--reasoning-parser"
# The recipes name a plugin, of which vLLM now has its own.
BUILT_IN = {"nano_v3": "nemotron_v3"}
# A recipe for a later release.
UNRELEASED = {"ernie5"}
EVERY = [
    *(parsers for *_, parsers in families._FAMILIES),
    *(parsers for _, parsers in families._BY_MARKUP),
]


@pytest.fixture(scope="module")
def registries(inputs):
    """For each flag, what each of its names stands for. Some are two names for one parser."""

    def read(package):
        tree = ast.parse((inputs / "vllm/vllm" / package / "__init__.py").read_text())
        return ast.literal_eval(next(node for node in ast.walk(tree) if isinstance(node, ast.Dict)))

    return {TOOL: read("tool_parsers"), REASONING: read("reasoning")}


@pytest.fixture(scope="module")
def recipes(inputs):
    """The flags of each model that a recipe gives a parser, quantised copies included."""
    found = {}
    for file in inputs.glob("vllm/recipes/models/*/*.yaml"):
        recipe = yaml.load(file.read_text(), yaml.CSafeLoader)
        features = [(recipe.get("features") or {}).get(name) or {} for name in ("tool_calling", "reasoning")]
        words = [*(recipe["model"].get("base_args") or ()), *(w for f in features for w in f.get("args", ()))]
        for variant in [{}, *recipe["variants"].values()]:
            flags = dict(pairwise([*words, *(variant.get("extra_args") or ())]))
            if flags.keys() & {TOOL, REASONING} and flags.get(TOOL) not in UNRELEASED:
                found[variant.get("model_id") or recipe["model"]["model_id"]] = flags
    # A thinking model, which the recipe of its Instruct sibling lists by mistake.
    del found["Qwen/Qwen3-235B-A22B-FP8"]
    assert len(found) > 200
    return found


def differences(parsers, flags, registries):
    """A parser that the recipe leaves out is none, except that every model is given one for tools."""
    ours = {TOOL: parsers.wanted.get(TOOL, parsers.tool), REASONING: parsers.reasoning}
    for flag, name in ours.items():
        theirs, known = BUILT_IN.get(flags.get(flag), flags.get(flag)), registries[flag]
        if (theirs or flag == REASONING) and known.get(name, name) != known.get(theirs, theirs):
            yield f"{name} for {theirs}"


def test_every_recipes_model_is_known_by_its_name(recipes, registries):
    wrong = {m: [*differences(parsers_for(m, "", ""), flags, registries)] for m, flags in recipes.items()}
    assert {model: what for model, what in wrong.items() if what} == {}


def test_recipes_models_are_known_by_their_files_alone(inputs, recipes, registries, templates):
    """vLLM's tests name a model of each architecture, and trl's notes a model of each template."""
    listing = (inputs / "vllm/tests/models/registry.py").read_text()
    named = re.findall(r'"(\w+For(?:CausalLM|ConditionalGeneration))": _HfExamplesInfo\(\s*"(.+?)"', listing)
    notes = (inputs / "packages/trl/chat_templates/README.md").read_text()
    shipped = re.findall(r"### `(\w+)\.jinja`\n\n[^\n]*?shipped by `(.+?)`", notes)
    template_of = {model: templates[name] for name, model in shipped if not name.endswith("_training")}
    found = {m: parsers_for("", architecture, template_of.get(m, "")) for architecture, m in named[::-1]}
    found = {model: parsers for model, parsers in found.items() if parsers.tool and model in recipes}
    wrong = {model: [*differences(parsers, recipes[model], registries)] for model, parsers in found.items()}
    assert len(found) > 35 and {model: what for model, what in wrong.items() if what} == {}


def test_every_name_is_one_that_vllm_has(inputs, vllm, offered, registries):
    reasoning = offered_reasoning_parsers(vllm, Progress())
    assert set(reasoning) == set(registries[REASONING])
    assert {parsers.reasoning for parsers in EVERY} - {None} <= set(reasoning)
    assert not takes(offered, TOOL, "unheard_of")
    assert [p.tool for p in EVERY if p.tool and not takes(offered, TOOL, p.tool)] == []
    flags = [(flag, value) for parsers in EVERY for flag, value in parsers.flags.items()]
    assert [flag for flag in flags if flag[0] not in offered or not takes(offered, *flag)] == []
    architectures = re.findall(
        r'"(\w+)": ', (inputs / "vllm/vllm/model_executor/models/registry.py").read_text()
    )
    patterns = [each for pattern, *_ in families._FAMILIES if pattern for each in pattern.split("|")]
    assert [each for each in patterns if not any(re.match(each, name) for name in architectures)] == []


def doctor(frontend, *outputs):
    async def check():
        async with httpx.AsyncClient(timeout=60, trust_env=False) as http:
            card = ModelCard(frontend.name, max_model_len=CONTEXT_TOKENS, owned_by="vllm")
            return await check_tool_call(Renderer(http, frontend.url, card.id), card)

    frontend.script(*outputs)
    return asyncio.run(check())


@pytest.mark.parametrize("name", MODELS)
def test_the_launchers_parser_reads_each_models_call(frontends, name):
    call = MODELS[name].call
    [finding] = doctor(frontends[name], call, call)
    assert finding.level == "ok" if call else "shows the model no tools" in finding.message, finding


def test_the_doctor_names_the_parser_that_a_call_needs(frontends):
    call = MODELS["glm-5_1"].call
    [finding] = doctor(frontends["glm-under-hermes"], call, call)
    assert finding.level == "fault" and "--tool-call-parser glm47" in finding.fix
    assert "whole as text and streamed as an empty answer" in finding.message


def test_the_doctor_does_not_blame_the_parser_of_a_model_that_made_no_call(frontends):
    [finding] = doctor(frontends["glm-under-hermes"], *["I would use look_up with the query Lisbon."] * 2)
    assert finding.level == "skipped" and "did not call" in finding.message
