"""Whether the replicas of one model are alike."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from serving.doctor.findings import Finding, Level


class Profile(NamedTuple):
    """None where a replica does not say."""

    root: str | None
    context_tokens: int | None
    block_tokens: int | None
    version: str | None
    # A hash of what its template and tokenizer make of a few prompts.
    rendering: str | None


_ASPECTS: dict[str, tuple[Level, str, str]] = {
    "rendering": (
        "fault",
        "They render one prompt in different ways, so answers and counts depend on the replica",
        "Give each the same model revision, --chat-template, template arguments and time zone.",
    ),
    "root": ("warning", "They load it from different places", "Check that these hold the same weights."),
    "context_tokens": (
        "warning",
        "Their context lengths differ, and the gateway holds all to the shortest",
        "Give each the same --max-model-len.",
    ),
    "block_tokens": ("warning", "Their cache blocks differ in size", "Give each the same --block-size."),
    "version": ("warning", "They run different versions", "Run one version of the engine."),
}


def judge_differences(profiles: Mapping[str, Profile]) -> list[Finding]:
    findings = []
    for aspect, (level, message, fix) in _ASPECTS.items():
        urls_by_value = defaultdict(list)
        for url, profile in profiles.items():
            if (value := getattr(profile, aspect)) is not None:
                urls_by_value[value].append(url)
        if len(urls_by_value) > 1:
            groups = "; ".join(f"{value} on {', '.join(urls)}" for value, urls in urls_by_value.items())
            findings.append(Finding("replicas", level, f"{message}: {groups}.", fix))
    if findings or len(profiles) < 2:
        return findings
    return [Finding("replicas", "ok", f"All {len(profiles)} are alike.")]
