"""Keep today's date out of the front of every prompt, where a chat template lets a launcher do so."""

import json

from serving.flags import Flags

# A real date would be false tomorrow, and a model believes what its template tells it. This stays true.
NO_DATE = "unknown"

# gpt-oss is rendered by vLLM's own code, which reads this. No other model does.
ENVIRONMENT = {"VLLM_SYSTEM_START_DATE": NO_DATE}


def date_flags(template: str) -> Flags:
    """Llama's templates read the clock only if they are given no `date_string`."""
    if "strftime_now" in template and "date_string is defined" in template:
        return {"--default-chat-template-kwargs": json.dumps({"date_string": NO_DATE})}
    return {}
