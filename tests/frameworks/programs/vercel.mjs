import assert from "node:assert";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, api] = process.argv.slice(2);
const weather = tool({
  description: "The forecast.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `warm in ${city}`,
});

for (const ask of [generateText, streamText]) {
  const result = await ask({
    model: createOpenAI({ baseURL: url, apiKey: "none" })[api]("toy"),
    providerOptions: { openai: { store: false } },
    prompt: "Is it warm?",
    tools: { weather },
    stopWhen: stepCountIs(3),
    experimental_telemetry: { isEnabled: false },
  });
  console.log(await result.text);
  if (api === "responses") assert.ok(await result.reasoningText, "no thought is shown");
}
