// Makes Node's `webgpu` package, which is Dawn, do what wgpu expects of a browser.

const define = (owner: object, name: string, value: unknown): unknown => Object.defineProperty(owner, name, { value });

export function completeWebGpu(): void {
  if (!globalThis.navigator?.gpu || !globalThis.GPUSupportedFeatures) return;
  // That package alone lacks this method, until it has been here.
  if ('values' in GPUSupportedFeatures.prototype) return;

  // wgpu wants iterators of two sets, whose `keys` give arrays here and cannot be replaced.
  define(GPUSupportedFeatures.prototype, 'values', function (this: GPUSupportedFeatures) {
    return new Set(this.keys()).values();
  });
  define(navigator.gpu, 'wgslLanguageFeatures', new Set(navigator.gpu.wgslLanguageFeatures.keys()));

  // It ends the process if the data is in a shared memory, as a wasm module's is.
  const { writeBuffer } = GPUQueue.prototype;
  function writeCopy(this: GPUQueue, ...[buffer, offset, data, ...range]: Parameters<GPUQueue['writeBuffer']>): void {
    const isShared = data instanceof Uint8Array && data.buffer instanceof SharedArrayBuffer;
    writeBuffer.call(this, buffer, offset, isShared ? data.slice() : data, ...range);
  }
  define(GPUQueue.prototype, 'writeBuffer', writeCopy);
}
