import { GREETING, milliseconds, text } from './job.js';

/** @import { Job } from './job.js' */

/** @param {Job} job */
async function open({ url, context, cpu, delay }) {
  const { load } = await import('lanecast');
  return load(url, { context, backend: cpu ? 'cpu' : 'webgpu', threads: cpu, worker: !delay });
}

/** @param {Job} job */
export async function generate(job) {
  const { prefill, decode, depth, runs } = job;
  const model = await open(job);
  const greedy = await model.bench({ prefill, decode, depth, runs });
  const sampled = await model.bench({ prefill: 0, decode, depth, runs, sampled: true });
  const samples = { prefill: greedy.prefill_runs, decode: greedy.decode_runs, sampled: sampled.decode_runs };
  return { samples, memory: sampled.memory };
}

/**
 * The model, as in a browser that polls for readbacks on a timer.
 * @param {Job} job
 */
async function withLateReadbacks(job) {
  const { mapAsync } = GPUBuffer.prototype;
  const model = await open(job);
  GPUBuffer.prototype.mapAsync = async function (...args) {
    await mapAsync.apply(this, args);
    await new Promise((resolve) => setTimeout(resolve, job.delay));
  };
  return model;
}

/** @param {Job} job */
export async function delayed(job) {
  const model = await withLateReadbacks(job);
  const { decode_runs } = await model.bench({ prefill: 0, decode: job.decode, depth: 0, runs: job.runs });
  return { samples: { delayed: decode_runs } };
}

const STORY = {
  type: 'object',
  properties: { title: { type: 'string' }, main_character: { type: 'string' }, story: { type: 'string' } },
  required: ['title', 'main_character', 'story'],
  additionalProperties: false,
};

/**
 * Tokens a second after the first, with late readbacks: with a penalty, with a schema, and with neither.
 * @param {Job} job
 */
export async function constrained(job) {
  const model = await withLateReadbacks(job);
  /** @type {Record<string, Partial<import('lanecast').ChatRequest>>} */
  const kinds = {
    neither: { ignore_eos: true },
    penalty: { ignore_eos: true, repetition_penalty: 1.1, frequency_penalty: 0.2 },
    schema: { response_format: { type: 'json_schema', json_schema: { name: 'story', schema: STORY } } },
  };
  /** @type {Record<string, number[]>} */
  const samples = {};
  // The first round compiles the shaders and the schema.
  for (let seed = 0; seed <= job.runs; seed++) {
    for (const [name, fields] of Object.entries(kinds)) {
      let start = 0;
      const { usage } = await model.chat.completions.create(
        {
          ...fields,
          messages: [{ role: 'user', content: 'Write a story as JSON, with title, main_character and story.' }],
          max_tokens: job.decode,
          seed,
          stream: false,
        },
        { onProgress: () => (start = performance.now()) },
      );
      const rate = (1000 * (usage.completion_tokens - 1)) / (performance.now() - start);
      if (seed > 0) samples[name] = [...(samples[name] ?? []), rate];
    }
  }
  return { samples };
}

/** @param {Job} job */
export async function visit(job) {
  const elapsed = await milliseconds(async () => {
    const model = await open(job);
    await model.chat.completions.create({
      messages: [{ role: 'user', content: text(GREETING) }],
      max_tokens: 1,
      temperature: 0,
    });
  });
  return { elapsed };
}

/**
 * What `lanecast/onnx` says of its optimizer's time. It does not wait for the weights to load.
 * @param {Job} job
 */
export async function optimize({ url }) {
  const { env, InferenceSession } = await import('lanecast/onnx');
  env.logLevel = 'verbose';
  return new Promise((resolve, reject) => {
    console.debug = (message) => message.includes('optimized') && resolve({ message });
    InferenceSession.create(url).catch(reject);
  });
}
