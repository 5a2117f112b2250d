// Drives the server through JavaScript's clients, at their defaults.
import { createReadStream, readFileSync } from 'node:fs';
import { createOpenAI } from '@ai-sdk/openai';
import { HumanMessage } from '@langchain/core/messages';
import { tool as langchainTool } from '@langchain/core/tools';
import { ChatOpenAI, OpenAIEmbeddings } from '@langchain/openai';
import { embedMany, experimental_transcribe, generateText, Output, stepCountIs, streamText, tool } from 'ai';
import OpenAI from 'openai';
import { zodResponseFormat, zodTextFormat } from 'openai/helpers/zod';
import { z } from 'zod';

const [job, baseURL, ...inputs] = process.argv.slice(2);
const [apiKey, model] = ['unused', 'any'];
const provider = createOpenAI({ baseURL, apiKey });
const client = new OpenAI({ baseURL, apiKey });
const hi = { role: 'user', content: 'Hi' };
const place = z.object({ city: z.string() });
const rome = z.object({ city: z.literal('Rome') });
const weather = { name: 'weather', description: 'The forecast.', parameters: z.toJSONSchema(place) };

async function chat() {
  const { completions } = client.chat;
  const first = (await completions.create({ model, messages: [hi] })).choices[0].message;
  const second = await completions.stream({ model, messages: [hi, first, hi] }).finalContent();
  const tools = [{ type: 'function', function: { ...weather, function: () => 'rain' } }];
  const told = await completions.runTools({ model, messages: [hi], tools, stream: true }).finalContent();
  const parsed = await completions.parse({ model, messages: [hi], response_format: zodResponseFormat(rome, 'place') });
  return [first.content, second, told, parsed.choices[0].message.parsed];
}

async function responses() {
  const first = await client.responses.create({ model, input: 'Hi' });
  const second = await client.responses.create({ model, input: 'Hi', previous_response_id: first.id });
  const tools = [{ type: 'function', ...weather }];
  const { output } = await client.responses.stream({ model, input: 'Hi', tools }).finalResponse();
  const result = { type: 'function_call_output', call_id: output.at(-1).call_id, output: 'rain' };
  const told = await client.responses.create({ model, input: [hi, ...output, result], tools });
  const parsed = await client.responses.parse({ model, input: 'Hi', text: { format: zodTextFormat(rome, 'place') } });
  return [first.output_text, second.output_text, told.output_text, parsed.output_parsed];
}

async function aiSdk(model) {
  const first = await generateText({ model, prompt: 'Hi' });
  const second = await generateText({ model, messages: [hi, ...first.response.messages, hi] });
  const tools = { weather: tool({ inputSchema: place, execute: () => 'rain' }) };
  const told = await streamText({ model, prompt: 'Hi', tools, stopWhen: stepCountIs(2) }).text;
  const { output } = await generateText({ model, prompt: 'Hi', output: Output.object({ schema: rome }) });
  return [first.text, second.text, told, output];
}

async function langchain(useResponsesApi) {
  const llm = new ChatOpenAI({ model, apiKey, configuration: { baseURL }, useResponsesApi });
  const asked = new HumanMessage('Hi');
  const first = await llm.invoke([asked]);
  const second = await llm.invoke([asked, first, asked]);
  const forecast = langchainTool(() => 'rain', { name: 'weather', schema: place });
  const calling = llm.bindTools([forecast]);
  let called;
  for await (const chunk of await calling.stream([asked])) called = called?.concat(chunk) ?? chunk;
  const told = await calling.invoke([asked, called, await forecast.invoke(called.tool_calls[0])]);
  return [first.text, second.text, told.text, await llm.withStructuredOutput(rome).invoke('Hi')];
}

/** Each client reports two turns, a tool loop and an object. */
async function conversations() {
  return {
    'openai chat': await chat(),
    'openai responses': await responses(),
    'ai chat': await aiSdk(provider.chat(model)),
    'ai responses': await aiSdk(provider(model)),
    'langchain chat': await langchain(false),
    'langchain responses': await langchain(true),
  };
}

async function embeddings() {
  return {
    openai: (await client.embeddings.create({ model, input: inputs })).data.map((it) => it.embedding),
    ai: (await embedMany({ model: provider.embedding(model), values: inputs })).embeddings,
    langchain: await new OpenAIEmbeddings({ apiKey, configuration: { baseURL } }).embedDocuments(inputs),
  };
}

async function transcriptions() {
  const [path] = inputs;
  return {
    openai: (await client.audio.transcriptions.create({ model, file: createReadStream(path) })).text,
    ai: (await experimental_transcribe({ model: provider.transcription(model), audio: readFileSync(path) })).text,
  };
}

console.log(JSON.stringify(await { conversations, embeddings, transcriptions }[job]()));
