import { LanecastError } from '../error.js';
import { startNudging } from '../webgpu.js';

// WebGPU's usage and map flags, whose globals do not exist where it does not.
const MAP_READ = 1;
const COPY_SRC = 4;
const COPY_DST = 8;

const THREADS = 256;
const MOST_WORKGROUPS = 65_535;

const COPY = `
@group(0) @binding(0) var<storage, read> source: array<u32>;
@group(0) @binding(1) var<storage, read_write> destination: array<u32>;

@compute @workgroup_size(${THREADS})
fn copy(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
  for (var word = id.x; word < arrayLength(&source); word += groups.x * ${THREADS}) {
    destination[word] = source[word];
  }
}`;

const pipelines = new WeakMap<GPUDevice, GPUComputePipeline>();

export function wholeWords(bytes: number): number {
  return Math.ceil(bytes / 4) * 4;
}

/** onnxruntime-web binds a page's buffers, so they may allow nothing but that. Such ones are copied by a shader. */
export function copy(device: GPUDevice, source: GPUBuffer, destination: GPUBuffer, bytes: number): void {
  const [encoder, size] = [device.createCommandEncoder(), wholeWords(bytes)];
  if (size === 0) return;
  if (source.usage & COPY_SRC && destination.usage & COPY_DST) {
    encoder.copyBufferToBuffer(source, 0, destination, 0, size);
  } else {
    const pipeline =
      pipelines.get(device) ??
      device.createComputePipeline({ layout: 'auto', compute: { module: device.createShaderModule({ code: COPY }) } });
    pipelines.set(device, pipeline);
    const entries = [source, destination].map((buffer, binding) => ({ binding, resource: { buffer, size } }));
    const pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
    pass.dispatchWorkgroups(Math.min(Math.ceil(size / 4 / THREADS), MOST_WORKGROUPS));
    pass.end();
  }
  device.queue.submit([encoder.finish()]);
}

/** `copy`, with a refusal of the device as an error. */
export async function checkedCopy(...args: Parameters<typeof copy>): Promise<void> {
  const [device] = args;
  device.pushErrorScope('validation');
  copy(...args);
  const refusal = await device.popErrorScope();
  if (refusal) throw new LanecastError('GPU', refusal.message);
}

export async function download(device: GPUDevice, source: GPUBuffer, bytes: number): Promise<ArrayBuffer> {
  const staging = device.createBuffer({ size: wholeWords(bytes), usage: MAP_READ | COPY_DST });
  const nudging = startNudging(device);
  try {
    await Promise.all([checkedCopy(device, source, staging, bytes), staging.mapAsync(MAP_READ)]);
    return staging.getMappedRange().slice(0, bytes);
  } catch (thrown) {
    throw new LanecastError('GPU', `a tensor could not be read back: ${Object(thrown).message}`);
  } finally {
    clearInterval(nudging);
    staging.destroy();
  }
}
