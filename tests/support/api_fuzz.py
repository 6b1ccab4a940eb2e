"""Run schemathesis on the OpenAPI description of a gateway of its own, with a fake engine. Needs `uvx`.

python -m tests.support.api_fuzz [SCHEMATHESIS OPTIONS]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.fakes.template import MODEL
from tests.support.processes import engine_process, gateway_process

_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
_OPTIONS = [
    *("--checks", _CHECKS, "--request-timeout", "10", "--seed", "1", "--suppress-health-check", "all"),
    # The gateway would call each address that is made up.
    *("--exclude-path", "/admin/replicas/add"),
]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            engine_process(folder) as engine,
            gateway_process(folder, [engine.url], transcripts=1) as gateway,
        ):
            api = httpx.get(f"{gateway.url}/openapi.json", trust_env=False).text
            api = json.loads(api.replace("my-model", MODEL))
            # Or nearly every call would end at `model_not_found`.
            api["components"]["schemas"]["Model"]["enum"] = [MODEL]
            (folder / "api.json").write_text(json.dumps(api))
            command = ["uvx", "schemathesis@4.32.5", "run", "api.json", "--url", gateway.url]
            failed = subprocess.run([*command, *_OPTIONS, *sys.argv[1:]], cwd=folder).returncode
        errors = [line for line in gateway.log.read_text().splitlines() if "Traceback" in line]
    print(*errors[:10], sep="\n")
    sys.exit(failed or bool(errors))


if __name__ == "__main__":
    main()
