"""A client that holds one conversation through a gateway."""

import json

from tests.support.messages import prose, system, user

RULES = prose(2000, "rules")


def tool(name, *parameters):
    properties = {p: {"type": "string", "description": f"The {p}. {prose(60, p)}"} for p in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {
        "type": "function",
        "function": {"name": name, "description": prose(200, name), "parameters": schema},
    }


TOOLS = [tool("search", "query", "limit"), tool("read", "path", "line", "count"), tool("book", "when", "who")]


def calling(name="read", **arguments):
    """A reply that calls a tool."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c", "type": "function", "function": function}],
    }


def shuffled(value, rng):
    """With the keys of every object in a random order."""
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


def shuffled_tools(tools, rng):
    return shuffled(rng.sample(tools, len(tools)), rng)


def miss_in(response):
    """The `x-warmline-miss` header as a mapping. Empty if there is none."""
    fields = (field.split("=") for field in response.headers.get("x-warmline-miss", "").split(", ") if field)
    return {name: int(value) if value.isdigit() else value for name, value in fields}


class Talk:
    """Change `messages`, `fields` or `headers` between calls to play a client's habits."""

    def __init__(self, gateway, rules=RULES, name="talk", headers=None, **fields):
        self.gateway, self.name, self.headers, self.fields = gateway, name, headers or {}, fields
        self.messages = [system(rules)] if rules else []
        self.responses = []

    def say(self, *messages):
        self.messages += messages
        response = self.gateway.chat(self.messages, self.headers, **self.fields)
        assert response.is_success, response.text
        self.responses.append(response)
        reply = response.json()["choices"][0]["message"]
        self.messages.append({name: value for name, value in reply.items() if value or name == "content"})
        return response

    def ask(self, chars=400):
        number = len(self.responses)
        return self.say(user(f"{self.name} asks {number}: {prose(chars, f'{self.name}{number}')}"))

    def answer_calls(self, result=None, then=()):
        result = result or f"Result {len(self.responses)}: {prose(400, len(self.responses))}"
        calls = self.messages[-1]["tool_calls"]
        return self.say(*({"role": "tool", "tool_call_id": c["id"], "content": result} for c in calls), *then)

    def after(self, turns, chars=400):
        for _ in range(turns):
            self.ask(chars)
        return self

    def stayed(self):
        """Whether every call was taken for one conversation, on one replica."""
        seen = {
            (r.headers["x-warmline-conversation"], r.headers["x-warmline-replica"]) for r in self.responses
        }
        return len(seen) == 1

    def misses(self):
        return [miss_in(response).get("cause") for response in self.responses]
