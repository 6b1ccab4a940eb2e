"""The metrics that the chart's queries name. Reading them takes no Helm."""

import re

from tests.k8s.programs import CHART

_SELECTOR = re.compile(r"([\w:]+)\{(?:\$GATEWAY|\$ENGINE| \{\{- \$\w+ \}\})([^}]*)\}")


def selectors():
    """Each metric, with the matchers that follow the release's own."""
    files = [CHART / "files/alerts.yaml", CHART / "files/panels.yaml", CHART / "templates/scalers.yaml"]
    return {match for path in files for match in _SELECTOR.findall(path.read_text())}


def vllm_metrics():
    return sorted({name for name, _ in selectors() if name.startswith("vllm:")})
