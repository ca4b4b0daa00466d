import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

url, api, budget = sys.argv[1], sys.argv[2], int(sys.argv[3])


def weather(city: str) -> str:
    """The forecast."""
    return f"warm in {city}"


for streaming in (False, True):
    model = ChatOpenAI(
        model="toy",
        base_url=url,
        api_key="none",
        extra_body={"thinking_budget": budget},
        use_responses_api=api == "responses",
        streaming=streaming,
    )
    print(create_agent(model, [weather]).invoke({"messages": [("user", "Is it warm?")]})["messages"][-1].text)
