import asyncio
import sys

from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_client, set_tracing_disabled
from openai import AsyncOpenAI

url, api, budget = sys.argv[1], sys.argv[2], int(sys.argv[3])
set_tracing_disabled(True)
set_default_openai_client(AsyncOpenAI(base_url=url, api_key="none"), use_for_tracing=False)


@function_tool
def weather(city: str) -> str:
    """The forecast."""
    return f"warm in {city}"


async def main():
    settings = ModelSettings(verbosity="low", extra_body={"thinking_budget": budget})
    agent = Agent(name="helper", model="toy", model_settings=settings, tools=[weather])
    print((await Runner.run(agent, "Is it warm?")).final_output)
    streamed = Runner.run_streamed(agent, "Is it warm?")
    async for _ in streamed.stream_events():
        pass
    print(streamed.final_output)


asyncio.run(main())
