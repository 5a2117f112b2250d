// Tallies the use of the GPU and of wasm memory, in the page and in each worker that it starts.

const tally = {
  /** @type {{ name: string, fallback: boolean }[]} */
  adapters: [],
  /** @type {string[]} */
  errors: [],
  dispatches: 0,
  gpu_bytes: 0,
};
/** @type {Set<WebAssembly.Memory>} */
const memories = new Set();
/** @type {Set<Worker>} */
const workers = new Set();
const channel = new BroadcastChannel('watch');

/**
 * Calls `listener` after each call of a method, with its receiver and its result.
 * @param {any} owner
 * @param {string} name
 * @param {(receiver: any, result: any) => unknown} listener
 */
function after(owner, name, listener) {
  const method = owner[name];
  owner[name] = function (/** @type {unknown[]} */ ...args) {
    const result = method.apply(this, args);
    listener(this, result);
    return result;
  };
}

/** @param {GPUAdapter} adapter */
function describe({ info }) {
  const name = info.description || `${info.vendor} ${info.architecture}`;
  return { name, fallback: info.isFallbackAdapter };
}

function watchDevices() {
  after(GPUAdapter.prototype, 'requestDevice', async (adapter, request) => {
    /** @type {GPUDevice | undefined} */
    const device = await request.catch(() => undefined);
    if (!device) return;
    tally.adapters.push(describe(adapter));
    // Work that the GPU refuses takes no time, and so would look fast.
    device.addEventListener('uncapturederror', ({ error }) => tally.errors.push(error.message));
    const { reason, message } = await device.lost;
    if (reason !== 'destroyed') tally.errors.push(`the device was lost: ${message}`);
  });
  for (const name of ['dispatchWorkgroups', 'dispatchWorkgroupsIndirect']) {
    after(GPUComputePassEncoder.prototype, name, () => tally.dispatches++);
  }
}

function watchBuffers() {
  const live = new WeakSet();
  let bytes = 0;
  after(GPUDevice.prototype, 'createBuffer', (_, buffer) => {
    live.add(buffer);
    bytes += buffer.size;
    tally.gpu_bytes = Math.max(tally.gpu_bytes, bytes);
  });
  after(GPUBuffer.prototype, 'destroy', (buffer) => {
    if (live.delete(buffer)) bytes -= buffer.size;
  });
}

function watchMemories() {
  WebAssembly.Memory = class extends WebAssembly.Memory {
    /** @param {WebAssembly.MemoryDescriptor} descriptor */
    constructor(descriptor) {
      super(descriptor);
      memories.add(this);
    }
  };
  for (const name of ['instantiate', 'instantiateStreaming']) {
    after(WebAssembly, name, async (_, request) => {
      const made = await request.catch(() => ({}));
      for (const exported of Object.values((made.instance ?? made).exports ?? {})) {
        if (exported[Symbol.toStringTag] === 'WebAssembly.Memory') memories.add(exported);
      }
    });
  }
}

function watchWorkers() {
  globalThis.Worker = class extends Worker {
    /**
     * @param {string | URL} url
     * @param {WorkerOptions} [options]
     */
    constructor(url, options) {
      // Threads share their parent's memory, and may be too busy to answer.
      const watched = options?.type === 'module' && !/^(em-pthread|lanecast-thread)/.test(options.name ?? '');
      const imports = [import.meta.url, new URL(url, location.href)].map((it) => `import ${JSON.stringify(it)};`);
      super(watched ? URL.createObjectURL(new Blob(imports, { type: 'text/javascript' })) : url, options);
      if (watched) workers.add(this);
    }

    terminate() {
      workers.delete(this);
      super.terminate();
    }
  };
}

/** A wasm memory never shrinks, so its size is its peak. */
const report = () => ({ ...tally, wasm_bytes: [...memories].reduce((sum, { buffer }) => sum + buffer.byteLength, 0) });

/** One report for the page, and one for each of its workers. */
export async function reports() {
  const all = [report()];
  await new Promise((resolve) => {
    channel.onmessage = ({ data }) => all.push(data) > workers.size && resolve(all);
    if (workers.size) channel.postMessage('report');
    else resolve(all);
  });
  return all;
}

if (navigator.gpu) {
  watchDevices();
  watchBuffers();
}
watchMemories();
if (globalThis.document) watchWorkers();
else channel.onmessage = ({ data }) => data === 'report' && channel.postMessage(report());
