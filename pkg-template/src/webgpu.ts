// What the wasm modules need of WebGPU and wgpu has no call for. src/web/webgpu.rs imports these.

const isFirefox = (): boolean => `${navigator.userAgent}`.includes('Firefox');

/** Runs `call` with one method replaced. That is synchronous, so no other code sees the replacement. */
function replacing<T extends object, K extends keyof T>(owner: T, name: K, method: T[K], call: () => void): void {
  const own = Object.getOwnPropertyDescriptor(owner, name);
  Object.defineProperty(owner, name, { value: method, configurable: true });
  try {
    call();
  } finally {
    if (own) Object.defineProperty(owner, name, own);
    else delete owner[name];
  }
}

/** wgpu names every limit that it knows, and a browser refuses a request with a name that it does not. */
export function withListedLimits(request: () => void): void {
  const { requestDevice } = GPUAdapter.prototype;
  function requestListed(this: GPUAdapter, descriptor?: GPUDeviceDescriptor): Promise<GPUDevice> {
    const listed = Object.entries(descriptor?.requiredLimits ?? {}).filter(([name]) => name in this.limits);
    return requestDevice.call(this, { ...descriptor, requiredLimits: Object.fromEntries(listed) });
  }
  replacing(GPUAdapter.prototype, 'requestDevice', requestListed, request);
}

/** What wgpu does not tell of a device. A new browser brings a new shader compiler. */
export function identify({ adapterInfo }: GPUDevice): string {
  return `${adapterInfo?.vendor} ${adapterInfo?.architecture} ${navigator.userAgent}`;
}

/** Compiles in the background the pipeline that `create` asks for. Resolves to it, or to what is wrong with it. */
export async function compileAsync(device: GPUDevice, create: () => void): Promise<GPUComputePipeline | string> {
  let compiling: Promise<GPUComputePipeline | string> | string = '';
  const start = (descriptor: GPUComputePipelineDescriptor): GPUComputePipeline => {
    compiling = device.createComputePipelineAsync(descriptor).catch(String);
    return {} as GPUComputePipeline;
  };
  device.pushErrorScope('validation');
  replacing(device, 'createComputePipeline', start, create);
  // A fault in the source is told here. The pipeline's own error only says that its module is invalid.
  const fault = await device.popErrorScope().catch(() => null);
  return fault?.message ?? compiling;
}

/** Hands wgpu a compiled pipeline, as the one that `create` asks for. */
export function adoptPipeline(device: GPUDevice, pipeline: GPUComputePipeline, create: () => void): void {
  replacing(device, 'createComputePipeline', () => pipeline, create);
}

/**
 * Firefox looks for finished work every 100 ms, and at each submission. So it gets empty ones while a result is
 * awaited, until `clearInterval` is called with what this returns.
 */
export function startNudging(device: GPUDevice): number {
  return isFirefox() ? Number(setInterval(() => device.queue.submit([]), 1)) : 0;
}
