// What every engine's module shares.

/**
 * @typedef {object} Job
 * @property {string} module The file that has the task.
 * @property {string} task The name of a function that takes this job.
 * @property {string} url The model.
 * @property {string[]} shards An ONNX model's weight files, which lie beside it.
 * @property {number} runs
 * @property {number} prefill Tokens in the timed prompt; 0 for none.
 * @property {number} decode
 * @property {number} depth Tokens in the cache before decoding starts.
 * @property {number} context
 * @property {boolean} [capture] Turns onnxruntime-web's graph capture on.
 * @property {number} [cpu] Runs on that many threads of the CPU.
 * @property {boolean} [isStrict] Hides relaxed SIMD from lanecast, as Safari and Node 20 lack it.
 * @property {string} [feeds] A file beside the model, with the type, the data and the sizes of each input.
 * @property {number} [delay] Milliseconds to add to each readback.
 * @property {string} [library] What to import for onnxruntime-web's API.
 */

/** Tokens in the first request of a visit. */
export const GREETING = 32;
/** Tokens in a text of one letter: the tokenizer puts two before it. */
export const SHORTEST = 3;

/** @param {number} tokens */
export const text = (tokens) => 'a'.repeat(1 + Math.max(0, tokens - SHORTEST));

/**
 * The ids that `lanecast bench` uses.
 * @param {number} count
 * @param {number} vocabulary
 */
export const prompt = (count, vocabulary) => Array.from({ length: count }, (_, at) => (at * 7919) % vocabulary);

/**
 * The figures of `runs` calls, after one that warms up.
 * @param {number} runs
 * @param {() => Promise<number>} measure
 */
export async function sample(runs, measure) {
  const figures = [];
  for (let run = 0; run <= runs; run++) figures.push(await measure());
  return figures.slice(1);
}

/** @param {() => Promise<unknown>} work */
export async function milliseconds(work) {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

/**
 * @param {number} tokens
 * @param {() => Promise<unknown>} work
 */
export const rate = async (tokens, work) => (1000 * tokens) / (await milliseconds(work));
