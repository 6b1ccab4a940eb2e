"""Run schemathesis on the OpenAPI description of a gateway of its own, with a fake engine. Needs `uvx`.

python -m tests.stress.api_fuzz [SCHEMATHESIS OPTIONS]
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


def with_real_names(url, replica_url):
    """The description, naming things that exist. Or nearly every request would end at a 404."""
    with httpx.Client(base_url=url, trust_env=False) as http:
        api = json.loads(http.get("/openapi.json").text.replace("my-model", MODEL))
        made = [http.post("/v1/responses", json={"model": MODEL, "input": f"hi {n}"}) for n in range(20)]
    names = {
        "name": [MODEL],
        "response_id": [response.json()["id"] for response in made],
        "conversation": [response.headers["x-warmline-conversation"] for response in made],
    }
    for item in api["paths"].values():
        for parameter in item.get("parameters", []) + item.get("get", {}).get("parameters", []):
            if parameter["name"] in names:
                parameter["schema"] = {"type": "string", "enum": names[parameter["name"]]}
    schemas = api["components"]["schemas"]
    schemas["Model"]["enum"] = [MODEL]
    schemas["ResponseRequest"]["properties"]["previous_response_id"]["enum"] = [None, *names["response_id"]]
    for action in ("uncordon", "remove"):
        body = api["paths"][f"/admin/replicas/{action}"]["post"]["requestBody"]
        body["content"]["application/json"]["schema"]["properties"]["url"]["enum"] = [replica_url]
    return api


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            engine_process(folder) as engine,
            gateway_process(folder, [engine.url], transcripts=1) as gateway,
        ):
            (folder / "api.json").write_text(json.dumps(with_real_names(gateway.url, engine.url)))
            command = ["uvx", "schemathesis@4.32.5", "run", "api.json", "--url", gateway.url]
            failed = subprocess.run([*command, *_OPTIONS, *sys.argv[1:]], cwd=folder).returncode
        errors = [line for line in gateway.log.read_text().splitlines() if "Traceback" in line]
    print(*errors[:10], sep="\n")
    sys.exit(failed or bool(errors))


if __name__ == "__main__":
    main()
