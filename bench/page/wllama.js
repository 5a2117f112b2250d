import { GREETING, milliseconds, SHORTEST, sample, text } from './job.js';

/** @import { Job } from './job.js' */

const GREEDY = { temperature: 0 };
const SAMPLED = { temperature: 0.7, top_p: 0.95, top_k: 0, min_p: 0 };

/** @param {Job} job */
async function open({ url, context, cpu }) {
  const { Wllama } = await import('@wllama/wllama');
  const wllama = new Wllama({ default: '/peers/@wllama/wllama/esm/wasm/wllama.wasm' });
  const device = cpu ? { n_gpu_layers: 0, n_threads: cpu } : { flash_attn: true };
  await wllama.loadModelFromUrl(url, { n_ctx: context, n_batch: 512, n_ubatch: 512, n_parallel: 1, ...device });
  return wllama;
}

/** @param {Job} job */
export async function generate(job) {
  const wllama = await open(job);

  /**
   * llama.cpp's own timings, which leave out the messages to and from its worker.
   * @param {number} length
   * @param {number} max_tokens
   * @param {object} options
   */
  async function complete(length, max_tokens, options) {
    const { timings } = await wllama.createCompletion({
      prompt: text(length),
      max_tokens,
      ignore_eos: true,
      ...options,
    });
    if (timings?.predicted_n !== max_tokens || timings.cache_n + timings.prompt_n !== Math.max(length, SHORTEST)) {
      throw new Error(`it counted other tokens than it was asked for: ${JSON.stringify(timings)}`);
    }
    return timings;
  }
  const prefill = async () => (await complete(job.prefill, 1, { ...GREEDY, cache_prompt: false })).prompt_per_second;
  /** The first token comes with the prompt, before the clock starts. */
  const decode = (/** @type {object} */ sampling) => async () =>
    (1000 * job.decode) / (await complete(job.depth + 1, job.decode + 1, sampling)).predicted_ms;

  return {
    samples: {
      prefill: job.prefill ? await sample(job.runs, prefill) : [],
      decode: await sample(job.runs, decode(GREEDY)),
      sampled: await sample(job.runs, decode(SAMPLED)),
    },
  };
}

/** @param {Job} job */
export async function visit(job) {
  const elapsed = await milliseconds(async () => {
    const wllama = await open(job);
    await wllama.createCompletion({ prompt: text(GREETING), max_tokens: 1, ...GREEDY });
  });
  return { elapsed };
}
