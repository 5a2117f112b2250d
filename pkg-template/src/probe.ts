import { node } from './node.js';

/** What this browser can run, and why not. */
export interface Probe {
  /** What `load` would run on by default. Null if it cannot run at all. */
  backend: 'webgpu' | 'cpu' | null;
  gpu: {
    /** Its name, where the browser tells it. */
    adapter: string;
    /** It is emulated on the CPU: right, but far slower than the `cpu` backend. */
    software: boolean;
    subgroups: boolean;
    /** The largest buffer that a kernel can read. Larger weights are split. */
    bufferBytes: number;
  } | null;
  /** The room that the browser has left for cached weights. Null if it keeps none. */
  cacheBytes: number | null;
  /** Each message says what is wrong and what to do. */
  problems: Problem[];
}

interface Problem {
  code: keyof typeof MESSAGES;
  message: string;
}

const MESSAGES = {
  NO_WASM: "WebAssembly with SIMD is missing or forbidden. Update the browser, or allow 'wasm-unsafe-eval'.",
  INSECURE_CONTEXT: 'WebGPU needs a secure page. Open it over HTTPS or on localhost.',
  NO_WEBGPU: 'This browser has no WebGPU. Try a current Chrome, Edge, Firefox or Safari.',
  NO_ADAPTER: 'The browser offers no GPU. Turn on its hardware acceleration, or update the graphics driver.',
  SOFTWARE_ADAPTER: 'The GPU is emulated, which is slower than running on the CPU. Turn on hardware acceleration.',
  NO_CACHE: 'Weights cannot be stored here, so each load downloads them. A private window is a common cause.',
};

/** A module whose one function type takes a SIMD vector. */
const SIMD_MODULE = [0, 97, 115, 109, 1, 0, 0, 0, 1, 5, 1, 0x60, 1, 0x7b, 0];

async function orNull<T>(ask: () => Promise<T>): Promise<T | null> {
  try {
    return await ask();
  } catch {
    return null;
  }
}

async function findGpu(): Promise<Probe['gpu']> {
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: 'high-performance' });
  if (!adapter) return null;
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  // An adapter may still refuse a device. These are the limits that `load` raises.
  (await adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } })).destroy();
  const { description, vendor, architecture, isFallbackAdapter } = adapter.info;
  return {
    adapter: description || `${vendor} ${architecture}`.trim() || 'WebGPU adapter',
    software: isFallbackAdapter === true,
    subgroups: adapter.features.has('subgroups'),
    bufferBytes: maxStorageBufferBindingSize,
  };
}

async function findRoom(): Promise<number | null> {
  await navigator.storage.getDirectory();
  const { quota = 0, usage = 0 } = await navigator.storage.estimate();
  // Without that, a worker writes through sync access handles, which a page cannot see.
  const canWrite = 'createWritable' in FileSystemFileHandle.prototype || typeof Worker !== 'undefined';
  return canWrite ? quota - usage : null;
}

/** Downloads nothing, and never rejects. */
export async function probe(): Promise<Probe> {
  const findWasm = () => WebAssembly.compile(Uint8Array.from(SIMD_MODULE));
  const [wasm, gpu, cacheBytes] = await Promise.all([orNull(findWasm), orNull(findGpu), orNull(findRoom)]);
  const codes: Problem['code'][] = [];
  if (!wasm) codes.push('NO_WASM');
  if (node)
    return {
      backend: wasm && ((await node.hasGpu()) ? 'webgpu' : 'cpu'),
      gpu,
      cacheBytes: await node.cacheRoom(),
      problems: [],
    };
  if (globalThis.isSecureContext === false) codes.push('INSECURE_CONTEXT');
  else if (!globalThis.navigator?.gpu) codes.push('NO_WEBGPU');
  else if (!gpu) codes.push('NO_ADAPTER');
  else if (gpu.software) codes.push('SOFTWARE_ADAPTER');
  if (cacheBytes === null) codes.push('NO_CACHE');
  const problems = codes.map((code) => ({ code, message: MESSAGES[code] }));
  return { backend: wasm && (gpu && !gpu.software ? 'webgpu' : 'cpu'), gpu, cacheBytes, problems };
}
