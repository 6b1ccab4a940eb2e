"""Each SDK's own way through three rounds of tools and a follow-up turn. Each gives its two answers.

Nothing is set but the base URL, the key and the model's name.
"""

import asyncio
import json
from dataclasses import dataclass

from tests.support.messages import prose

ROUNDS = 3
FOLLOW_UP = "And in one word?"
SCHEMA = {
    "type": "object",
    "properties": {"page": {"type": "integer"}, "book": {"type": "string"}},
    "required": ["page", "book"],
}
READ = {"name": "read", "description": "Read a page."}


def read(page: int, book: str) -> str:
    """Read a page."""
    return f"Page {page} of {book}: {prose(1200, page)}"


def next_reply(messages):
    """What the model is to say to a chat request."""
    page = 1 + sum(message["role"] == "tool" for message in messages)
    if page > ROUNDS:
        return {"content": "Café." if messages[-1]["role"] == "user" else "It is about a café."}
    function = {"name": "read", "arguments": json.dumps({"page": page, "book": "the log"})}
    return {"content": "Reading." if page == 2 else None, "tool_calls": [{"function": function}]}


ANSWERS = ["It is about a café.", "Café."]


@dataclass(frozen=True)
class Task:
    url: str
    key: str
    model: str
    rules: str
    question: str
    stream: bool

    @property
    def openai(self):
        return {"base_url": f"{self.url}/v1", "api_key": self.key}

    @property
    def anthropic(self):
        return {"base_url": self.url, "api_key": self.key}

    @property
    def turns(self):
        return self.question, FOLLOW_UP


def openai_chat(task):
    import openai

    messages = [{"role": "system", "content": task.rules}]
    tools = [{"type": "function", "function": READ | {"parameters": SCHEMA}}]

    def ask(client):
        call = {"model": task.model, "messages": messages, "tools": tools}
        if not task.stream:
            return client.chat.completions.create(**call).choices[0].message
        with client.chat.completions.stream(**call) as stream:
            return stream.get_final_completion().choices[0].message

    with openai.OpenAI(**task.openai) as client:
        for question in task.turns:
            messages.append({"role": "user", "content": question})
            while (reply := ask(client)).tool_calls:
                messages.append(reply)
                for call in reply.tool_calls:
                    result = read(**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            messages.append(reply)
            yield reply.content


def openai_responses(task, chained=False):
    import openai

    items = []
    call = {"model": task.model, "instructions": task.rules}
    call["tools"] = [{"type": "function", **READ, "parameters": SCHEMA}]

    def ask(client):
        if task.stream:
            with client.responses.stream(input=items, **call) as stream:
                response = stream.get_final_response()
        else:
            response = client.responses.create(input=items, **call)
        if chained:
            items[:], call["previous_response_id"] = [], response.id
        else:
            items.extend(response.output)
        return response, [item for item in response.output if item.type == "function_call"]

    with openai.OpenAI(**task.openai) as client:
        for question in task.turns:
            items.append({"role": "user", "content": question})
            response, uses = ask(client)
            while uses:
                for use in uses:
                    result = read(**json.loads(use.arguments))
                    items.append({"type": "function_call_output", "call_id": use.call_id, "output": result})
                response, uses = ask(client)
            yield response.output_text


def openai_responses_chained(task):
    return openai_responses(task, chained=True)


def anthropic_messages(task):
    import anthropic

    messages = []
    call = {"model": task.model, "max_tokens": 200, "system": task.rules}
    call["tools"] = [READ | {"input_schema": SCHEMA}]

    def ask(client):
        if task.stream:
            with client.messages.stream(messages=messages, **call) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(messages=messages, **call)
        messages.append({"role": "assistant", "content": reply.content})
        return reply

    with anthropic.Anthropic(**task.anthropic) as client:
        for question in task.turns:
            messages.append({"role": "user", "content": question})
            while (reply := ask(client)).stop_reason == "tool_use":
                results = [
                    {"type": "tool_result", "tool_use_id": use.id, "content": read(**use.input)}
                    for use in reply.content
                    if use.type == "tool_use"
                ]
                messages.append({"role": "user", "content": results})
            yield reply.content[0].text


def anthropic_tool_runner(task):
    import anthropic

    messages = []
    call = {"model": task.model, "max_tokens": 200, "system": task.rules, "stream": task.stream}
    with anthropic.Anthropic(**task.anthropic) as client:
        for question in task.turns:
            messages.append({"role": "user", "content": question})
            tools = [anthropic.beta_tool(read)]
            runner = client.beta.messages.tool_runner(messages=list(messages), tools=tools, **call)
            for step in runner:
                reply = step.get_final_message() if task.stream else step
                messages.append({"role": "assistant", "content": reply.content})
                if results := runner.generate_tool_call_response():
                    messages.append(results)
            yield reply.content[0].text


def openai_agents(task):
    import agents
    import openai

    async def run():
        answers, items = [], []
        async with openai.AsyncOpenAI(**task.openai) as client:
            model = agents.OpenAIProvider(openai_client=client).get_model(task.model)
            agent = agents.Agent(
                "reader", instructions=task.rules, model=model, tools=[agents.function_tool(read)]
            )
            for question in task.turns:
                items.append({"role": "user", "content": question})
                if task.stream:
                    result = agents.Runner.run_streamed(agent, items)
                    async for _ in result.stream_events():
                        pass
                else:
                    result = await agents.Runner.run(agent, items)
                items = result.to_input_list()
                answers.append(result.final_output)
        return answers

    agents.set_tracing_disabled(True)
    return asyncio.run(run())


def pydantic_ai(task, messages_api=False):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def follow(_, events):
        async for _ in events:
            pass

    async def run():
        if messages_api:
            model = AnthropicModel(task.model, provider=AnthropicProvider(**task.anthropic))
        else:
            model = OpenAIResponsesModel(task.model, provider=OpenAIProvider(**task.openai))
        answers, history = [], []
        async with Agent(model, instructions=task.rules, tools=[read]) as agent:
            for question in task.turns:
                handler = follow if task.stream else None
                result = await agent.run(question, message_history=history, event_stream_handler=handler)
                history = result.all_messages()
                answers.append(result.output)
        return answers

    return asyncio.run(run())


def pydantic_ai_messages(task):
    return pydantic_ai(task, messages_api=True)


def langchain_openai(task, **options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    messages, reader = [("system", task.rules)], tool(read)
    model = ChatOpenAI(model=task.model, **task.openai, **options).bind_tools([reader])

    def ask():
        first, *rest = model.stream(messages) if task.stream else [model.invoke(messages)]
        messages.append(sum(rest, first))
        return messages[-1]

    for question in task.turns:
        messages.append(("user", question))
        while (reply := ask()).tool_calls:
            messages += [reader.invoke(call) for call in reply.tool_calls]
        yield reply.text


def langchain_openai_responses(task):
    return langchain_openai(task, use_responses_api=True)


LOOPS = {
    loop.__name__: loop
    for loop in (
        openai_chat,
        openai_responses,
        openai_responses_chained,
        anthropic_messages,
        anthropic_tool_runner,
        openai_agents,
        pydantic_ai,
        pydantic_ai_messages,
        langchain_openai,
        langchain_openai_responses,
    )
}
NO_TELEMETRY = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OTEL_SDK_DISABLED": "true"}
