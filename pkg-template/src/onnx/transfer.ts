import { invalid, toError } from '../error.js';
import { arrayType, bytesOf } from './arrays.js';
import { checkedCopy, copy, download } from './buffers.js';
import { byteLength, isTensor, Tensor, type TensorLike } from './tensor.js';

/** A tensor on its way into the module. A function copies it into the module's own GPU buffer. */
export interface Feed {
  name: string;
  type: string;
  dims: readonly number[];
  data: Uint8Array | ((destination: GPUBuffer) => void);
}

/** A tensor on its way out. */
export type Output = [type: Tensor.Type, dims: number[], data: Uint8Array | GPUBuffer];

/** A clone has the fields, and not the getters. */
function hostBytes(tensor: TensorLike): Uint8Array {
  const data = tensor.data ?? (tensor as { cpuData?: unknown }).cpuData;
  if (!ArrayBuffer.isView(data)) throw invalid(`its ${tensor.type} data is no typed array`);
  return bytesOf(data);
}

export function toFeed(name: string, tensor: TensorLike, device: GPUDevice | undefined): Feed {
  if (!isTensor(tensor)) throw invalid(`the input ${JSON.stringify(name)} must be a Tensor, not ${typeof tensor}`);
  const described = { name, type: tensor.type, dims: [...tensor.dims] };
  if (tensor.location === 'gpu-buffer' && device) {
    const source = tensor.gpuBuffer as GPUBuffer;
    return { ...described, data: (destination) => copy(device, source, destination, byteLength(tensor)) };
  }
  try {
    return { ...described, data: hostBytes(tensor).slice() };
  } catch (thrown) {
    const error = toError(thrown);
    throw Object.assign(error, { message: `the input ${JSON.stringify(name)}: ${error.message}` });
  }
}

export function toTensor([type, dims, data]: Output, device: GPUDevice | undefined): Tensor {
  const kind = arrayType(type);
  if (data instanceof Uint8Array || !device) return new Tensor(type, new kind((data as Uint8Array).buffer), dims);
  const tensor: Tensor = Tensor.fromGpuBuffer(data, {
    dataType: type,
    dims,
    download: async () => new kind(await download(device, data, byteLength(tensor))),
    dispose: () => data.destroy(),
  });
  return tensor;
}

/** Moves a result into the tensor that the caller set aside for it, which is in the same place. */
export async function fill(
  name: string,
  target: TensorLike,
  result: Tensor,
  device: GPUDevice | undefined,
): Promise<TensorLike> {
  try {
    const [wanted, found] = [target, result].map(({ type, dims }) => `${type}[${dims}]`);
    if (wanted !== found) throw invalid(`the output ${JSON.stringify(name)} is ${found}, and its fetch is ${wanted}`);
    if (target.location === 'gpu-buffer' && device) {
      await checkedCopy(device, result.gpuBuffer, target.gpuBuffer as GPUBuffer, byteLength(result));
    } else {
      hostBytes(target).set(bytesOf(result.data));
    }
    return target;
  } finally {
    result.dispose();
  }
}
