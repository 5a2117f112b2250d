// What the public API needs of an engine, whether it runs here or in a worker.

import type { Benchmark } from './bench-types.js';
import type { Inspection } from './inspection.js';

export interface Adapter {
  /** Its name, where the browser tells it. */
  adapter: string;
  backend: 'webgpu' | 'cpu';
  /** A GPU that is emulated on the CPU: right, but very slow. */
  software: boolean;
  /** Whether the kernels use subgroup operations. */
  subgroups: boolean;
}

export interface Loaded {
  adapter: Adapter;
  context: number;
  takesImages: boolean;
  takesAudio: boolean;
}

export type Report =
  | { kind: 'progress'; loaded: number; total: number; downloaded: number }
  | { kind: 'note' | 'detail' | 'warning'; message: string };

/** On Node's disk. */
export interface DiskFolder {
  root: string;
  /** The model's file, if that was named. */
  selector?: string;
}

export type Source = string | Blob[] | DiskFolder;

/** Without an `mmproj`, the model's own encoders are loaded, and with `false` none. */
export interface Sources {
  model: Source;
  mmproj?: Source | false | undefined;
  draft?: Source | undefined;
  lora: Source | undefined;
}

/** `src/web/train.rs` reads it. */
export interface Training {
  sources: Sources;
  request: string;
  training: string;
  lines: Uint8Array;
}

export interface TrainingStep {
  step: number;
  steps: number;
  loss: number | null;
  held_out_loss: number | null;
  tokens: number;
  seconds: number;
}

export type NamedBytes = [name: string, bytes: Uint8Array<ArrayBuffer>];

/** The next bytes of a file, or undefined at its end. */
export type Pull = () => Promise<Uint8Array | undefined>;

/** Requests are JSON, in the shapes of `src/web/text.rs`, and so is what `create` gives. Only its calls may overlap. */
export interface Engine {
  load(sources: Sources, request: string, onReport: (report: Report) => void, signal: AbortSignal): Promise<Loaded>;
  create(
    request: string,
    pull: Pull | undefined,
    onChunk: (chunk: string) => void,
    signal: AbortSignal,
  ): Promise<string>;
  setLora(source: Source | undefined, signal: AbortSignal): Promise<void>;
  /** In place of `load`. */
  finetune(
    run: Training,
    onUpdate: (update: Report | TrainingStep) => void,
    signal?: AbortSignal,
  ): Promise<NamedBytes[]>;
  bench(request: string, signal: AbortSignal): Promise<Benchmark>;
  inspect(): Promise<Inspection>;
  dispose(): Promise<void>;
}
