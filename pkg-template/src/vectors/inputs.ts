// Copies what a caller passes, and refuses what would change on its way to the wasm module. The module checks the rest.

import { invalid } from '../error.js';
import type { Batch } from './calls.js';
import type { Entry, Vector } from './types.js';

export function checkKeys(options: unknown, ...known: string[]): void {
  if (typeof options !== 'object' || options === null) throw invalid(`expected an object with ${known.join(', ')}`);
  const unknown = Object.keys(options).find((key) => !known.includes(key));
  if (unknown !== undefined) throw invalid(`unknown field ${unknown}; expected ${known.join(', ')}`);
}

/** UTF-8 has no place for half of a surrogate pair, so two such strings could become one. */
export function text(value: unknown, what: string): string {
  if (typeof value === 'string' && !/\p{Surrogate}/u.test(value)) return value;
  throw invalid(`${what} must be a string of whole characters`);
}

export function list<T>(values: readonly T[], what: string): T[] {
  if (!Array.isArray(values)) throw invalid(`${what} must be an array`);
  return Array.from(values);
}

/** JSON would turn NaN into null, and a Set into an empty object. A filter would match more without an undefined. */
export function json(value: unknown, what: 'metadata' | 'filter' | 'options'): string {
  const check = (key: string, own: unknown): unknown => {
    const isLost =
      (typeof own === 'number' && !Number.isFinite(own)) ||
      (typeof own === 'object' && own !== null && !Array.isArray(own) && Symbol.iterator in own) ||
      ['function', 'symbol'].includes(typeof own) ||
      (own === undefined && what === 'filter');
    if (isLost) throw new Error(`${key || 'it'} is ${String(own)}, which JSON cannot hold`);
    return own;
  };
  try {
    return JSON.stringify(value, check) ?? '';
  } catch (thrown) {
    throw invalid(`${what}: ${(thrown as Error).message}`);
  }
}

/** Of a filter that is a function. A promise would accept every entry. */
export function verdict(value: unknown): boolean {
  if (value instanceof Promise) throw invalid('filter: the function must not be async');
  return Boolean(value);
}

export function checkVector(vector: Vector, dimensions: number): Vector {
  const isNumbers = Array.isArray(vector)
    ? vector.findIndex((value) => typeof value !== 'number') < 0
    : /Float\d+Array/.test(Object.prototype.toString.call(vector));
  if (!isNumbers) throw invalid('a vector must be an array of numbers or a Float32Array');
  if (vector.length !== dimensions)
    throw invalid(`the vector has ${vector.length} numbers, and the index ${dimensions}`);
  return vector;
}

export function batch(entries: readonly Entry<unknown>[], dimensions: number): Batch {
  const all = list(entries, 'the entries');
  const own: Batch = { ids: [], vectors: new Float32Array(all.length * dimensions), metadata: [] };
  for (const [index, entry] of all.entries()) {
    try {
      checkKeys(entry, 'id', 'vector', 'metadata');
      own.ids.push(text(entry.id, 'an id'));
      own.vectors.set(checkVector(entry.vector, dimensions), index * dimensions);
      own.metadata.push(json(entry.metadata, 'metadata'));
    } catch (thrown) {
      throw invalid(`entry ${index}: ${(thrown as Error).message}`);
    }
  }
  return own;
}
