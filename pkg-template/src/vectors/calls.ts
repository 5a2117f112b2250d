// What an index asks of its wasm module, which in a page is in a worker.

import type { Sink } from './place.js';
import type { Metric, VectorStorage } from './types.js';

/** Entries, with their vectors end to end and their metadata as JSON. */
export interface Batch {
  ids: string[];
  vectors: Float32Array;
  metadata: string[];
}

export interface Settings {
  dimensions: number;
  storage: VectorStorage;
  metric: Metric;
}

export interface Match {
  id: string;
  score: number;
  metadata: string;
}

export type Call =
  | { kind: 'open'; name: string; options: string }
  | { kind: 'delete'; name: string }
  | { kind: 'add'; batch: Batch }
  | { kind: 'remove'; ids: string[] }
  | { kind: 'search'; vector: Float32Array; k: number; filter: string | undefined }
  | { kind: 'ids'; filter: string | undefined }
  | { kind: 'import'; name: string; snapshot: Blob; replace: boolean }
  | { kind: 'export' | 'close' };

export interface Outcome {
  value: unknown;
  size: number;
}

export interface Connection {
  /** One at a time. `write` gets the pieces of an export. */
  call(call: Call, write?: Sink['write']): Promise<Outcome>;
  end(): void;
}

/** What differs between a page and Node. */
export interface Runtime {
  connect(): Connection;
  openFile(path: string): Promise<Blob>;
  /** Replaces the file with what `fill` writes, once that is whole. */
  saveFile(path: string, fill: (write: Sink['write']) => Promise<unknown>): Promise<void>;
}
