/** `q8` takes 8.5 bits for each number, and `q4` 4.5. */
export type VectorStorage = 'f32' | 'q8' | 'q4';

/** The best hit has the highest cosine or dot product, or the lowest Euclidean distance. */
export type Metric = 'cosine' | 'dot' | 'euclidean';

export type Vector = readonly number[] | Float32Array | Float64Array;

/** What is left out is as the stored index has it. What is given must agree with that. */
export interface IndexOptions {
  /** The numbers in each vector. Without it, the index must exist. */
  dimensions?: number;
  /** For a new index, `f32` by default. */
  storage?: VectorStorage;
  /** For a new index, `cosine` by default. */
  metric?: Metric;
  /** `auto` searches a large index on the GPU, and a small one on the CPU. The hits are the same. */
  backend?: 'auto' | 'webgpu' | 'cpu';
}

export interface Entry<Metadata> {
  id: string;
  vector: Vector;
  /** Anything that JSON can hold. It comes back with each hit, and filters see its fields. */
  metadata?: Metadata;
}

export interface Hit<Metadata> {
  id: string;
  score: number;
  /** `undefined` if the entry has none. */
  metadata: Metadata;
}

type Scalar = string | number | boolean | null;

/** All that are given must hold. A field that is an array passes if one of its elements does. */
export interface Condition {
  $eq?: Scalar;
  $ne?: Scalar;
  $in?: readonly Scalar[];
  $nin?: readonly Scalar[];
  $gt?: string | number;
  $gte?: string | number;
  $lt?: string | number;
  $lte?: string | number;
  $exists?: boolean;
}

/** A value or a condition for each field of the metadata. All must hold. */
export interface Filter {
  $and?: readonly Filter[];
  $or?: readonly Filter[];
  $not?: Filter;
  [field: string]: Scalar | Condition | Filter | readonly Filter[] | undefined;
}

export interface SearchOptions<Metadata> {
  /** The most hits to give: 10 by default. */
  k?: number;
  /** A function is slower than an object where it accepts few entries. */
  filter?: Filter | ((metadata: Metadata, id: string) => boolean);
}
