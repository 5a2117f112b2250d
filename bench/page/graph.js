// Times an ONNX graph, from inputs on the CPU to its output on the CPU.
import { milliseconds, sample } from './job.js';
import { count, library, open, openCaptured, ports } from './session.js';

/** @import { Job } from './job.js' */

// One run on a GPU is too short to be a steady sample.
const SAMPLE_MILLISECONDS = 250;

/** @param {ReturnType<typeof ports>[number]} port */
function input({ name, type, dims }) {
  const length = count(dims);
  if (type === 'float32') return Float32Array.from({ length }, (_, at) => Math.sin(at));
  return BigInt64Array.from({ length }, (_, at) => BigInt(name === 'input_ids' ? 1000 + 97 * at : 1));
}

/** @param {Job} job */
async function plain(job) {
  const { Tensor } = await library(job);
  const session = await open(job);
  /** @type {Record<string, ['float32', number[], number[]]> | undefined} */
  const given = job.feeds && (await (await fetch(new URL(job.feeds, job.url))).json());
  const tensors = given
    ? Object.entries(given).map(([name, parts]) => [name, new Tensor(...parts)])
    : ports(session.inputMetadata).map((port) => [port.name, new Tensor(input(port), port.dims)]);
  const feeds = Object.fromEntries(tensors);
  return async () => /** @type {Float32Array} */ (Object.values(await session.run(feeds))[0]?.data);
}

/** @param {Job} job */
async function captured(job) {
  const { session, run } = await openCaptured(job);
  const inputs = Object.fromEntries(ports(session.inputMetadata).map((port) => [port.name, input(port)]));
  return () => run(inputs);
}

/** @param {Job} job */
export async function infer(job) {
  if (job.isStrict) WebAssembly.validate = () => false;
  const run = await (job.capture ? captured(job) : plain(job));
  /** @type {Float32Array} */
  let output = new Float32Array();
  const times = await sample(job.runs, async () => {
    let total = 0;
    let runs = 0;
    for (; total < SAMPLE_MILLISECONDS; runs++) total += await milliseconds(async () => (output = await run()));
    return total / runs;
  });
  return { samples: { inference: times }, output: [...output] };
}
