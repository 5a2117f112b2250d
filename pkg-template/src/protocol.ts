// The messages between a page and its worker. One call runs at a time, so they need no ids.

import type { Source } from './engine.js';
import type { Failure } from './error.js';

export type Call =
  | { kind: 'load'; source: Source; request: string }
  | { kind: 'create' | 'bench'; request: string }
  | { kind: 'dispose' };

export type ToWorker = Call | { kind: 'abort' };

export type FromWorker =
  { kind: 'update'; value: unknown } | { kind: 'done'; value: unknown } | { kind: 'failed'; failure: Failure };
