// Opens ONNX models through onnxruntime-web's API, whichever library gives it.

/** @import { InferenceSession, Tensor } from 'onnxruntime-web/webgpu' */
/** @import { Job } from './job.js' */
/** @typedef {typeof import('onnxruntime-web/webgpu')} Ort */

// WebGPU's flags, whose globals TypeScript does not know.
const MAP_READ = 1;
const COPY_DST = 8;
const BYTES = { float16: 2, float32: 4, int32: 4, int64: 8 };

/**
 * @param {Job} job
 * @returns {Promise<Ort>}
 */
export const library = (job) => import(job.library ?? 'onnxruntime-web/webgpu');

/**
 * @param {Job} job
 * @param {InferenceSession.SessionOptions} [options]
 * @param {(url: string) => Promise<string>} [locate] Gives another address for a file.
 */
export async function open(job, options, locate = async (url) => url) {
  const ort = await library(job);
  if (job.cpu) ort.env.wasm.numThreads = job.cpu;
  const files = job.shards.map(async (path) => ({ path, data: await locate(new URL(path, job.url).href) }));
  return ort.InferenceSession.create(await locate(job.url), {
    // Given as a string, the provider is not told of graph capture.
    executionProviders: [{ name: job.cpu ? 'wasm' : 'webgpu' }],
    externalData: await Promise.all(files),
    enableGraphCapture: job.capture,
    ...options,
  });
}

/**
 * Makes onnxruntime-web log where it places each node. A session that logs so much is too slow to be timed.
 * @param {Job} job
 */
export async function place(job) {
  await open(job, { logSeverityLevel: 0 });
}

/**
 * The type and sizes of a session's inputs or outputs.
 * @param {readonly InferenceSession.ValueMetadata[]} metadata
 */
export const ports = (metadata) =>
  /** @type {InferenceSession.TensorValueMetadata[]} */ (metadata).map(({ name, type, shape }) => ({
    name,
    type: /** @type {keyof typeof BYTES} */ (type),
    dims: shape.map(Number),
  }));

/** @param {readonly number[]} dims */
export const count = (dims) => dims.reduce((product, size) => product * size, 1);

/**
 * Gives zeroed GPU tensors that are outputs of another session. onnxruntime-web forgets a page's own buffers
 * after each run, and a capture that has one then fails.
 * @param {Job} job
 */
async function openAllocator(job) {
  const { InferenceSession, Tensor } = await library(job);
  const session = await InferenceSession.create(new URL('allocator.onnx', job.url).href, {
    executionProviders: ['webgpu'],
    preferredOutputLocation: 'gpu-buffer',
  });
  /** @type {Tensor[]} */
  const owners = [];
  return {
    /** @param {ReturnType<typeof ports>[number]} port */
    async allocate({ type, dims }) {
      const zeros = new Tensor(new Float32Array(Math.ceil((count(dims) * BYTES[type]) / 4)));
      const owner = /** @type {Tensor} */ ((await session.run({ zeros })).copy);
      owners.push(owner);
      return Tensor.fromGpuBuffer(owner.gpuBuffer, { dataType: type, dims });
    },
    async close() {
      for (const owner of owners) owner.dispose();
      await session.release();
    },
  };
}

/**
 * A session with graph capture: each input and output has one GPU buffer for good.
 * @param {Job} job
 * @param {InferenceSession.SessionOptions} [options]
 */
export async function openCaptured(job, options) {
  const { allocate, close } = await openAllocator(job);
  const session = await open(job, options);
  const device = await (await library(job)).env.webgpu.device;
  /** @type {Record<string, Tensor>} */
  const feeds = {};
  /** @type {Record<string, Tensor>} */
  const fetches = {};
  for (const port of ports(session.inputMetadata)) feeds[port.name] = await allocate(port);
  for (const port of ports(session.outputMetadata)) {
    // A decoder's cache is updated in place.
    fetches[port.name] = feeds[port.name.replace('present', 'past_key_values')] ?? (await allocate(port));
  }
  const result = /** @type {Tensor} */ (Object.values(fetches)[0]);
  const readback = device.createBuffer({ size: 4 * result.size, usage: MAP_READ | COPY_DST });

  return {
    session,
    /**
     * Writes these inputs, runs, and reads back the first output.
     * @param {Record<string, ArrayBufferView>} inputs
     */
    async run(inputs) {
      for (const [name, data] of Object.entries(inputs)) {
        device.queue.writeBuffer(/** @type {Tensor} */ (feeds[name]).gpuBuffer, 0, data);
      }
      await session.run(feeds, fetches);
      const encoder = device.createCommandEncoder();
      encoder.copyBufferToBuffer(result.gpuBuffer, 0, readback, 0, readback.size);
      device.queue.submit([encoder.finish()]);
      await readback.mapAsync(MAP_READ);
      const data = new Float32Array(readback.getMappedRange()).slice();
      readback.unmap();
      return data;
    },
    async release() {
      await session.release();
      await close();
      readback.destroy();
    },
  };
}
