import { invalid } from '../error.js';

export interface DataTypeMap {
  float32: Float32Array;
  /** A Float16Array where the browser has one. */
  float16: Uint16Array;
  bfloat16: Uint16Array;
  float64: Float64Array;
  int8: Int8Array;
  uint8: Uint8Array;
  int16: Int16Array;
  uint16: Uint16Array;
  int32: Int32Array;
  uint32: Uint32Array;
  int64: BigInt64Array;
  uint64: BigUint64Array;
  bool: Uint8Array;
}

export type Type = keyof DataTypeMap;
export type TypedArray = DataTypeMap[Type];
export type Elements = TypedArray | Uint8ClampedArray | readonly (number | bigint | boolean)[];

interface ArrayType {
  new (buffer: ArrayBufferLike, byteOffset?: number, length?: number): TypedArray;
  from(values: never[]): TypedArray;
  readonly BYTES_PER_ELEMENT: number;
  readonly name: string;
}

// Where two types share an array, the first is what a bare array of that kind means.
const ARRAYS: Record<Type, ArrayType> = {
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  uint8: Uint8Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
  float16: (globalThis as { Float16Array?: ArrayType }).Float16Array ?? Uint16Array,
  bfloat16: Uint16Array,
};

export function arrayType(type: string): ArrayType {
  if (!Object.hasOwn(ARRAYS, type)) throw invalid(`tensors of ${type} are not supported`);
  return ARRAYS[type as Type];
}

export function typeOf(data: unknown): Type {
  if (data instanceof Uint8ClampedArray) return 'uint8';
  if (Array.isArray(data) && typeof data[0] === 'boolean') return 'bool';
  const type = (Object.keys(ARRAYS) as Type[]).find((type) => data instanceof ARRAYS[type]);
  if (!type) throw invalid("a tensor's type can be left out only for a typed array or a list of booleans");
  return type;
}

/** A typed array of the right kind is shared, not copied. */
export function toArray(type: Type, data: Elements): TypedArray {
  const kind = arrayType(type);
  if (data instanceof kind) return data;
  if ((type === 'float16' && data instanceof Uint16Array) || (type === 'uint8' && data instanceof Uint8ClampedArray)) {
    return new kind(data.buffer, data.byteOffset, data.length);
  }
  // A number would become the bits of a float, and not its value.
  const holdsBits = type !== 'uint16' && kind === Uint16Array;
  if (!Array.isArray(data) || holdsBits) throw invalid(`the data of a ${type} tensor must be a ${kind.name}`);
  try {
    return kind.from((type.endsWith('int64') ? data.map(BigInt) : data) as never[]);
  } catch (thrown) {
    throw invalid(`the data of a ${type} tensor is invalid: ${Object(thrown).message}`);
  }
}

export function bytesOf(array: ArrayBufferView): Uint8Array {
  return new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
}
