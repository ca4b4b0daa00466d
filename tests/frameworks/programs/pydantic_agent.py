import asyncio
import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

url, api, budget = sys.argv[1], sys.argv[2], int(sys.argv[3])
kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
model = kind("toy", provider=OpenAIProvider(base_url=url, api_key="none"))
agent = Agent(model, model_settings={"extra_body": {"thinking_budget": budget}})


@agent.tool_plain
def weather(city: str) -> str:
    """The forecast."""
    return f"warm in {city}"


async def main():
    print((await agent.run("Is it warm?")).output)
    async with agent.run_stream("Is it warm?") as streamed:
        print(await streamed.get_output())


asyncio.run(main())
