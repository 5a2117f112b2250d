import { invalid, LanecastError } from '../error.js';

declare global {
  // These merge with the real ones, and stand in for them where TypeScript knows no WebGPU.
  interface GPUBuffer {
    label: string;
  }
  interface GPUDevice {
    label: string;
  }
}

import type * as arrays from './arrays.js';
import { arrayType, type Elements, toArray, typeOf } from './arrays.js';
import { wholeWords } from './buffers.js';
import * as images from './images.js';

/** Elements on the GPU, with what their owner lets the tensor do. */
interface OnGpu<T extends Tensor.Type> {
  gpuBuffer: GPUBuffer;
  download?: (() => Promise<Tensor.DataTypeMap[T]>) | undefined;
  dispose?: (() => void) | undefined;
}

export declare namespace Tensor {
  type DataTypeMap = arrays.DataTypeMap;
  type Type = arrays.Type;
  type DataType = arrays.TypedArray;
  type DataLocation = 'none' | 'cpu' | 'gpu-buffer';
}

export type TypedTensor<T extends Tensor.Type> = Tensor<T>;

/** What a run reads of a tensor: one of ours, one of onnxruntime's, or a structured clone of either. */
export interface TensorLike {
  readonly type: string;
  readonly dims: readonly number[];
  readonly location?: string;
  readonly data?: unknown;
  readonly gpuBuffer?: unknown;
}

export function isTensor(value: unknown): value is TensorLike {
  const { type, dims } = Object(value);
  return typeof type === 'string' && Array.isArray(dims);
}

/** A symbol, so that cloning passes over it: neither a buffer nor a function can be cloned. */
const GPU = Symbol('gpu');

function sizeOf(dims: readonly number[]): number {
  const isSize = (size: number): boolean => Number.isInteger(size) && size >= 0 && size < 2 ** 31;
  if (!Array.isArray(dims) || !dims.every(isSize))
    throw invalid(`a tensor's dims must be a list of sizes, not ${dims}`);
  return dims.reduce((count, size) => count * size, 1);
}

export function byteLength({ type, dims }: TensorLike): number {
  return sizeOf(dims) * arrayType(type).BYTES_PER_ELEMENT;
}

export class Tensor<T extends Tensor.Type = Tensor.Type> {
  readonly type: T;
  readonly dims: readonly number[];
  readonly size: number;
  // Named as onnxruntime's are, since pages read them from a tensor or its clone. None is a `#` field, which a clone
  // lacks and a Proxy cannot reach.
  cpuData: Tensor.DataTypeMap[T] | undefined;
  dataLocation: Tensor.DataLocation = 'cpu';
  private [GPU]: OnGpu<T> | undefined;

  constructor(type: T, data: Elements, dims?: readonly number[]);
  constructor(data: Tensor.DataTypeMap[T] | Uint8ClampedArray | readonly boolean[], dims?: readonly number[]);
  constructor(...args: unknown[]) {
    const typed = typeof args[0] === 'string' ? args : [typeOf(args[0]), ...args];
    const [type, data, dims] = typed as [T, Elements, readonly number[] | undefined];
    this.type = type;
    this.cpuData = toArray(type, data) as Tensor.DataTypeMap[T];
    this.dims = dims ?? [this.cpuData.length];
    this.size = sizeOf(this.dims);
    if (this.size !== this.cpuData.length) {
      throw invalid(`a tensor of [${this.dims}] has ${this.size} elements, and its data has ${this.cpuData.length}`);
    }
  }

  /** The buffer stays its owner's: the tensor reads it only through `download`, and frees it only through `dispose`. */
  static fromGpuBuffer<T extends Tensor.Type = 'float32'>(
    gpuBuffer: GPUBuffer,
    options: { dataType?: T; dims: readonly number[] } & Omit<OnGpu<T>, 'gpuBuffer'>,
  ): Tensor<T> {
    const { dataType = 'float32' as T, dims, download, dispose } = options;
    const empty = new Tensor(dataType, new (arrayType(dataType))(new ArrayBuffer(0)));
    const tensor = Object.assign(empty, { dims, size: sizeOf(dims) });
    const needed = wholeWords(byteLength(tensor));
    if (!(gpuBuffer?.size >= needed)) {
      throw invalid(`${dataType}[${dims}] needs a GPUBuffer of ${needed} bytes, not of ${gpuBuffer?.size}`);
    }
    tensor.cpuData = undefined;
    tensor.dataLocation = 'gpu-buffer';
    tensor[GPU] = { gpuBuffer, download, dispose };
    return tensor;
  }

  /** A batch of one image. A string is its URL. */
  static async fromImage(image: images.ImageSource, options: images.FromImageOptions = {}): Promise<Tensor<'float32'>> {
    return new Tensor('float32', ...(await images.fromImage(image, options)));
  }

  toImageData(options: images.ToImageOptions = {}): ImageData {
    return images.toImageData(this.data, this.dims, options);
  }

  /** As a PNG. */
  toDataURL(options?: images.ToImageOptions): string {
    return images.toDataURL(this.toImageData(options));
  }

  get location(): Tensor.DataLocation {
    return this.dataLocation;
  }

  get data(): Tensor.DataTypeMap[T] {
    if (!this.cpuData) throw this.absent('its data is on the GPU; await getData(), or read gpuBuffer');
    return this.cpuData;
  }

  get gpuBuffer(): GPUBuffer {
    if (!this[GPU]) throw this.absent('its data is not on the GPU');
    return this[GPU].gpuBuffer;
  }

  /** Brings the data to the CPU, where it then stays. `releaseData` also frees the GPU's copy. */
  async getData(releaseData = false): Promise<Tensor.DataTypeMap[T]> {
    const gpu = this[GPU];
    if (!this.cpuData) {
      if (!gpu?.download) throw this.absent('it was made without a download function');
      const data = await gpu.download();
      if (this.location === 'none') return data;
      this.cpuData = data;
      this.dataLocation = 'cpu';
    }
    if (releaseData) this.release();
    return this.cpuData;
  }

  /** The same data in another shape. */
  reshape(dims: readonly number[]): Tensor<T> {
    if (this.location !== 'gpu-buffer') return new Tensor(this.type, this.data, dims);
    if (sizeOf(dims) !== this.size) throw invalid(`cannot reshape [${this.dims}] to [${dims}]`);
    return Tensor.fromGpuBuffer(this.gpuBuffer, { dataType: this.type, dims, download: this[GPU]?.download });
  }

  dispose(): void {
    this.release();
    this.cpuData = undefined;
    this.dataLocation = 'none';
  }

  private release(): void {
    this[GPU]?.dispose?.();
    this[GPU] = undefined;
  }

  private absent(reason: string): LanecastError {
    if (this.location === 'none') return new LanecastError('DISPOSED', 'the tensor has been disposed');
    return invalid(`the tensor cannot give that: ${reason}`);
  }
}
