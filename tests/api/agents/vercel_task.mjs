// Run a task with Vercel's AI SDK. Arguments: the model, the task, and `stream` or `whole`.
import { readFileSync } from "node:fs";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [model, prompt, mode] = process.argv.slice(2);
const read_file = tool({
  description: "Read a text file.",
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => readFileSync(path, "utf8"),
});
const system = readFileSync("instructions.txt", "utf8");
const options = { model: openai(model), system, prompt, tools: { read_file }, stopWhen: stepCountIs(5) };
const result = mode === "stream" ? streamText(options) : await generateText(options);
console.log(await result.text);
