"""A task for each agent framework: `python agent_clients.py TASK URL` prints its result as JSON.

It runs in the frameworks' own environment, and imports nothing of this project.
"""

import asyncio
import json
import sys
from typing import Literal

from pydantic import BaseModel

QUESTION = "What is the weather in Paris?"
City = Literal["Paris", "Oslo"]
asked = []


class Report(BaseModel):
    city: City
    sky: Literal["sunny", "rainy"]


def weather(city: City) -> str:
    """Tell the weather.

    Args:
        city: The city.
    """
    asked.append(city)
    return f"It is sunny in {city}."


def openai_package(url):
    import openai

    class Place(BaseModel):
        city: City

    client = openai.OpenAI(base_url=url, api_key="none")
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    shared = {"model": "m", "temperature": 0, "tools": tools, "parallel_tool_calls": False}
    messages = [{"role": "user", "content": QUESTION}]
    reply = client.chat.completions.create(messages=messages, tool_choice="required", **shared)
    (call,) = reply.choices[0].message.tool_calls
    result = weather(**json.loads(call.function.arguments))
    messages += [
        reply.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": result},
    ]
    last = client.chat.completions.parse(
        messages=messages, tool_choice="none", response_format=Report, **shared
    )
    response = client.responses.parse(input=QUESTION, tool_choice="required", **shared)
    weather(response.output[0].parsed_arguments.city)
    return last.choices[0].message.parsed.model_dump()


def openai_agents(url, route):
    import agents
    import openai

    agents.set_tracing_disabled(True)  # or it sends traces to its makers
    client = openai.AsyncOpenAI(base_url=url, api_key="none")
    kind = agents.OpenAIChatCompletionsModel if route == "chat" else agents.OpenAIResponsesModel
    agent = agents.Agent(
        name="forecaster",
        instructions="Report the weather as JSON.",
        model=kind("m", client),
        model_settings=agents.ModelSettings(
            temperature=0, tool_choice="required", parallel_tool_calls=False
        ),
        # Given the choice, so small a model would call for ever.
        tools=[agents.function_tool(weather, is_enabled=lambda *_: not asked)],
        output_type=Report,
    )

    async def whole_and_streamed():
        whole = await agents.Runner.run(agent, QUESTION)
        asked.clear()
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        assert streamed.final_output == whole.final_output
        return whole.final_output.model_dump()

    return asyncio.run(whole_and_streamed())


def pydantic_ai(url, route):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIChatModel if route == "chat" else OpenAIResponsesModel
    model = kind("m", provider=OpenAIProvider(base_url=url, api_key="none"))
    settings = {"temperature": 0, "parallel_tool_calls": False}

    async def by_a_tool_then_by_a_schema():
        first = await Agent(model, output_type=weather, model_settings=settings).run(QUESTION)
        agent = Agent(model, output_type=NativeOutput(Report), model_settings=settings)
        async with agent.run_stream("Report it.", message_history=first.all_messages()) as stream:
            return (await stream.get_output()).model_dump()

    return asyncio.run(by_a_tool_then_by_a_schema())


def inspect_ai(url, route):
    import inspect_ai as inspect
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ResponseSchema, get_model
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import ToolDef, ToolFunction
    from inspect_ai.util import json_schema

    async def execute(city: City) -> str:
        return weather(city)

    tool = ToolDef(execute, "weather", "Tell the weather.", {"city": "The city."})
    steps = [
        use_tools(tool, tool_choice=ToolFunction("weather")),
        generate(tool_calls="single"),
        use_tools(tool, tool_choice="none"),
        generate(response_schema=ResponseSchema(name="report", json_schema=json_schema(Report))),
    ]
    model = get_model(
        "openai-api/local/m", base_url=url, api_key="none", responses_api=route == "responses"
    )
    task = inspect.Task(dataset=[Sample(QUESTION)], solver=steps)
    (log,) = inspect.eval(task, model, display="none", temperature=0, max_tokens=64, max_retries=0)
    assert log.status == "success", log.error
    return json.loads(log.samples[0].output.completion)


if __name__ == "__main__":
    report = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({"asked": asked, "report": report}))
