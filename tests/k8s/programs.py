"""The programs that these tests run, and the chart through them."""

import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "k8s/warmline"
EXAMPLES = {path.stem: path for path in sorted((ROOT / "k8s/examples").glob("*.yaml"))}


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not on the path: {', '.join(missing)}. See .ci/kubernetes-programs")


class Failed(Exception):
    pass


def run(*words, text=None, **options):
    result = subprocess.run([*map(str, words)], input=text, capture_output=True, text=True, **options)
    if result.returncode:
        raise Failed(f"{' '.join(map(str, words))}\n{result.stdout}{result.stderr}")
    return result.stdout


def template(example, values=None, release="llm", namespace="serving"):
    return _template(example, json.dumps(values or {}), release, namespace)


@cache
def _template(example, values, release, namespace):
    require("helm")
    files = ["--values", EXAMPLES[example], "--values", "-"]
    return run("helm", "template", release, CHART, "--namespace", namespace, *files, text=values)


def rendered(example, values=None, **names):
    return [each for each in yaml.load_all(template(example, values, **names), yaml.CSafeLoader) if each]


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}
