// The messages between a page and its worker. Each has the id of its call.

import type { NamedBytes, Source, Sources, Training } from './engine.js';
import type { Failure } from './error.js';

export type Call =
  | { kind: 'load'; sources: Sources; request: string }
  | { kind: 'create'; request: string; hasFile: boolean }
  | { kind: 'setLora'; source: Exclude<Source, Blob[]> | NamedBytes[] | undefined }
  | { kind: 'finetune'; run: Training }
  | { kind: 'bench'; request: string }
  | { kind: 'inspect' | 'dispose' };

/** The answer to a `pull`: bytes, neither at the file's end, or why it cannot be read. */
export type Piece = { kind: 'piece'; bytes?: Uint8Array; problem?: string };

export type ToWorker<Own> = Own | Piece | { kind: 'abort' };

export type Answer =
  | { kind: 'update'; value: unknown }
  | { kind: 'pull' }
  | { kind: 'done'; value: unknown }
  | { kind: 'failed'; failure: Failure };

export type FromWorker = { id: number } & Answer;
