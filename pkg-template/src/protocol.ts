// The messages between a page and its worker. Each has the id of its call.

import type { Sources } from './engine.js';
import type { Failure } from './error.js';

export type Call =
  | { kind: 'load'; sources: Sources; request: string }
  | { kind: 'create' | 'bench'; request: string }
  | { kind: 'inspect' | 'dispose' };

export type ToWorker = { id: number } & (Call | { kind: 'abort' });

export type Answer =
  { kind: 'update'; value: unknown } | { kind: 'done'; value: unknown } | { kind: 'failed'; failure: Failure };

export type FromWorker = { id: number } & Answer;
