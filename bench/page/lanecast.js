import { GREETING, milliseconds, text } from './job.js';

/** @import { Job } from './job.js' */

/** @param {Job} job */
async function open({ url, context, cpu, delay }) {
  const { load } = await import('lanecast');
  return load(url, { context, backend: cpu ? 'cpu' : 'webgpu', worker: !delay });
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
 * Decodes as in a browser that polls for readbacks on a timer.
 * @param {Job} job
 */
export async function delayed(job) {
  const { mapAsync } = GPUBuffer.prototype;
  const model = await open(job);
  GPUBuffer.prototype.mapAsync = async function (...args) {
    await mapAsync.apply(this, args);
    await new Promise((resolve) => setTimeout(resolve, job.delay));
  };
  const { decode_runs } = await model.bench({ prefill: 0, decode: job.decode, depth: 0, runs: job.runs });
  return { samples: { delayed: decode_runs } };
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
