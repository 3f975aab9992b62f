"use strict";
// From the settings to a request, and from the server's answer to events.
const $ = (id) => document.getElementById(id);
const apiKey = () => $("key").value.trim();
let alternatives = 5;

// Beside the page, so that it works behind a gateway's path prefix.
const address = (path) => location.origin + location.pathname.replace(/playground\/*$/, path);

function keyError() {
  const what = apiKey() ? "The API key is wrong. Enter the right one" : "This server needs an API key. Enter it";
  return Object.assign(new Error(`${what} in the last field of the settings.`), { field: "key" });
}

async function call(path, options = {}) {
  if (/[^ -\xff]/.test(apiKey())) throw keyError(); // no header can hold it
  const headers = { "Content-Type": "application/json", ...(apiKey() && { Authorization: `Bearer ${apiKey()}` }) };
  const response = await fetch(address(path), { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached. Check that it runs, and send again.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw keyError();
  const error = (await response.json().catch(() => ({}))).error;
  const fromGateway = `The server cannot be reached: what stands in front of it answered HTTP ${response.status}.`;
  throw Object.assign(new Error(error?.message ?? error ?? fromGateway), { param: error?.param });
}

// JSON that the user typed goes into a body as text, since JavaScript would round its large integers.
function typedJson(id) {
  const text = $(id).value.trim();
  try {
    if (text) JSON.parse(text);
  } catch (error) {
    throw new Error(`The ${id} field is not valid JSON: ${error.message}`);
  }
  return text;
}

function settings() {
  const fields = { model: $("model").value && JSON.stringify($("model").value) };
  for (const name of ["temperature", "top_p", "max_tokens"]) {
    if ($(name).validity.badInput) throw new Error(`The ${name} field is not a number.`);
    fields[name] = $(name).value && String($(name).valueAsNumber);
  }
  const seed = $("seed").value.trim(), schema = typedJson("schema");
  if (!/^(-?\d+)?$/.test(seed)) throw new Error("The seed is not a whole number.");
  fields.seed = seed && String(BigInt(seed));
  fields.response_format = schema && `{"type":"json_schema","json_schema":{"name":"reply","schema":${schema}}}`;
  return fields;
}

// `input` is a chat's messages, or a prompt to complete.
function requestFor(input) {
  const chat = Array.isArray(input);
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const own = chat
    ? { messages: JSON.stringify([...system, ...input]), tools: typedJson("tools"), logprobs: true, top_logprobs: alternatives }
    : { prompt: JSON.stringify(input), logprobs: alternatives };
  const fields = Object.entries({ ...settings(), ...own, stream: true }).filter(([, json]) => json !== "");
  const body = `{${fields.map(([name, json]) => `"${name}":${json}`)}}`;
  return { path: chat ? "v1/chat/completions" : "v1/completions", body };
}

async function post(input, signal) {
  const { path, body } = requestFor(input);
  try {
    return await call(path, { method: "POST", body, signal });
  } catch (error) {
    if (!alternatives || !error.param?.endsWith("logprobs")) throw error;
    alternatives -= 1; // the server's limit is lower
    return post(input, signal);
  }
}

function curlFor(input) {
  const { path, body } = requestFor(input);
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = apiKey() ? ['-H "Authorization: Bearer ${API_KEY:?set it to your key}"'] : [];
  // printf is part of the shell, so a picture is not held to the length of a program's argument.
  const lines = [`printf %s ${quote(body)} |`, `curl -N ${quote(address(path))}`, "-H 'Content-Type: application/json'"];
  return [...lines, ...key, "--data-binary @-"].join(" \\\n  ");
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch((error) => {
      if (error.name === "AbortError") throw error;
      return { done: true };
    });
    if (done) throw new Error("The connection closed before the reply was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
