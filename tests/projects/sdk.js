// Drives the provider through the AI SDK's own functions.
import { embed, embedMany, generateText, jsonSchema, Output, stepCountIs, streamText, tool } from 'ai';
import { load } from 'lanecast';
import { createLanecast } from 'lanecast/ai';

const { chat, embedder, schema, texts } = JSON.parse(process.argv[2]);
const lanecast = createLanecast({ kvCache: 'f32' });
const call = { model: lanecast(chat), prompt: 'hi', temperature: 0, maxOutputTokens: 12 };
const failure = (promise) => promise.then(() => 'it succeeded').catch((error) => error.code ?? error.name);
const report = {};

const { text, finishReason, usage } = await generateText(call);
report.generated = [text, finishReason, usage.inputTokens, usage.outputTokens];

const stream = streamText(call);
report.pieces = [];
for await (const piece of stream.textStream) report.pieces.push(piece);
report.streamed = [await stream.text, await stream.finishReason, (await stream.usage).inputTokens];

const roomy = { ...call, maxOutputTokens: 100 };
report.object = (await generateText({ ...roomy, output: Output.object({ schema: jsonSchema(schema) }) })).output;

const withTools = {
  ...roomy,
  tools: { f: tool({ inputSchema: jsonSchema(schema), execute: async ({ a }) => ({ twice: 2 * a }) }) },
  providerOptions: { lanecast: { parallel_tool_calls: false } },
  prepareStep: ({ stepNumber }) => (stepNumber === 0 ? { toolChoice: 'required' } : { toolChoice: 'none' }),
  stopWhen: stepCountIs(2),
};
report.steps = [(await generateText(withTools)).steps, await streamText(withTools).steps].map(([first, second]) => ({
  reason: first.finishReason,
  input: first.toolCalls[0].input,
  output: first.toolResults[0].output,
  grew: second.usage.inputTokens > first.usage.inputTokens,
}));

const model = lanecast.embeddingModel(embedder);
report.one = (await embed({ model, value: texts[0] })).embedding;
report.many = (await embedMany({ model, values: texts })).embeddings;

const picture = [{ role: 'user', content: [{ type: 'file', mediaType: 'image/png', data: new Uint8Array(1) }] }];
report.failures = [
  await failure(generateText({ ...call, model: lanecast('./absent.gguf') })),
  await failure(generateText({ model: call.model, messages: picture })),
  await failure(
    generateText({ ...call, abortSignal: AbortSignal.abort('stop') }).catch((thrown) =>
      Promise.reject({ code: thrown }),
    ),
  ),
];
await lanecast.dispose();

const loaded = await load(chat, { kvCache: 'f32' });
report.again = [(await generateText(call)).text, (await generateText({ ...call, model: lanecast(loaded) })).text];
console.log('\n%j', report);
