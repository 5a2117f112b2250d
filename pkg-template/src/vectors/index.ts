// `lanecast/vectors`. docs/vectors.md is its manual.

import { invalid, toError } from '../error.js';
import type { Call, Connection, Match, Settings } from './calls.js';
import { batch, checkKeys, checkVector, json, list, text, verdict } from './inputs.js';
import type { Sink } from './place.js';
import { closed, runtime } from './runtime.js';
import type { Entry, Filter, Hit, IndexOptions, Metric, SearchOptions, Vector, VectorStorage } from './types.js';

export { type ErrorCode, LanecastError } from '../error.js';
export type * from './types.js';

/** More than any index holds, and within the module's 32 bits. */
const MOST_HITS = 2 ** 31;

const rethrow = (thrown: unknown): Promise<never> => Promise.reject(toError(thrown));

function checkName(name: string): string {
  if (name === '') throw invalid('the name of an index must not be empty');
  return text(name, 'the name of an index');
}

const filterJson = (filter: unknown): string | undefined => (filter === undefined ? undefined : json(filter, 'filter'));

/** Entries that are stored, and searched in memory. Any number of tabs or processes may have one index open. */
export class VectorIndex<Metadata = Record<string, unknown>> {
  readonly dimensions: number;
  readonly storage: VectorStorage;
  readonly metric: Metric;
  readonly #connection: Connection;
  #size: number;
  /** The end of the calls so far. */
  #idle: Promise<unknown> = Promise.resolve();
  #closing: Promise<void> | undefined;

  private constructor(connection: Connection, settings: Settings, size: number) {
    this.dimensions = settings.dimensions;
    this.storage = settings.storage;
    this.metric = settings.metric;
    this.#connection = connection;
    this.#size = size;
  }

  /** Reads the index of that name, or creates it. In Node the name is the path of a folder. */
  static async open<Metadata = Record<string, unknown>>(
    name: string,
    options: IndexOptions = {},
  ): Promise<VectorIndex<Metadata>> {
    const call: Call = { kind: 'open', name: checkName(name), options: json(options, 'options') };
    const connection = runtime.connect();
    try {
      const { value, size } = await connection.call(call);
      return new VectorIndex(connection, value as Settings, size);
    } catch (thrown) {
      connection.end();
      throw toError(thrown);
    }
  }

  /** Deletes the index of that name, if there is one. */
  static async delete(name: string): Promise<void> {
    const call: Call = { kind: 'delete', name: checkName(name) };
    const connection = runtime.connect();
    await connection.call(call).catch(rethrow).finally(connection.end);
  }

  /** The number of entries, as of the last call. */
  get size(): number {
    return this.#size;
  }

  /** Calls run in the order in which they were made. */
  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    if (this.#closing) return Promise.reject(closed());
    const result = this.#idle.then(work);
    this.#idle = result.catch(() => {});
    return result;
  }

  async #call<T>(call: Call, write?: Sink['write']): Promise<T> {
    const { value, size } = await this.#connection.call(call, write).catch(rethrow);
    this.#size = size;
    return value as T;
  }

  /** Resolves once all of them are stored, or stores none. One whose id is known replaces the old one. */
  async add(entries: readonly Entry<Metadata>[]): Promise<void> {
    const call: Call = { kind: 'add', batch: batch(entries, this.dimensions) };
    await this.#inTurn(() => this.#call(call));
  }

  /** Resolves, once that is stored, to how many of these ids it had. */
  async remove(ids: readonly string[]): Promise<number> {
    const call: Call = { kind: 'remove', ids: list(ids, 'the ids').map((id) => text(id, 'an id')) };
    return this.#inTurn(() => this.#call(call));
  }

  /** The `k` best entries among those that pass the filter, the best first. */
  async search(vector: Vector, options: SearchOptions<Metadata> = {}): Promise<Hit<Metadata>[]> {
    checkKeys(options, 'k', 'filter');
    const { k = 10, filter } = options;
    if (!Number.isInteger(k) || k < 0) throw invalid(`k must be a whole number, not ${String(k)}`);
    const query = Float32Array.from(checkVector(vector, this.dimensions));
    const isFunction = typeof filter === 'function';
    const conditions = isFunction ? undefined : filterJson(filter);
    const accepts = isFunction ? ({ id, metadata }: Hit<Metadata>) => verdict(filter(metadata, id)) : () => true;
    return this.#inTurn(async () => {
      // A function stays on this side, so it is shown more and more hits until it has accepted enough.
      for (let count = Math.min(k, MOST_HITS); ; count = Math.min(8 * count, MOST_HITS)) {
        const found = await this.#call<Match[]>({ kind: 'search', vector: query, k: count, filter: conditions });
        const hits = found.map((it) => ({ ...it, metadata: it.metadata ? JSON.parse(it.metadata) : undefined }));
        const accepted = hits.filter(accepts);
        if (accepted.length >= k || found.length < count) return accepted.slice(0, k);
      }
    });
  }

  /** Of the entries that pass the filter, in no particular order. */
  async ids(filter?: Filter): Promise<string[]> {
    const call: Call = { kind: 'ids', filter: filterJson(filter) };
    return this.#inTurn(() => this.#call(call));
  }

  /** All entries, as one snapshot file. */
  export(): Promise<Blob>;
  /** In Node, writes that file. One that is there stays whole until the new one is. */
  export(path: string): Promise<void>;
  export(path?: string): Promise<unknown> {
    const fill = (write: Sink['write']): Promise<void> => this.#call({ kind: 'export' }, write);
    return this.#inTurn(async () => {
      if (path !== undefined) return runtime.saveFile(text(path, 'a path'), fill);
      const pieces: BlobPart[] = [];
      await fill(async (piece) => void pieces.push(piece));
      return new Blob(pieces);
    });
  }

  /**
   * Adds the entries of a snapshot with the same dimensions, storage and metric. `replace` also removes all others.
   * In Node the snapshot may be a path.
   */
  async import(snapshot: Blob | BufferSource | string, options: { replace?: boolean } = {}): Promise<void> {
    checkKeys(options, 'replace');
    const { replace = false } = options;
    if (typeof replace !== 'boolean') throw invalid('replace must be true or false');
    const source = ArrayBuffer.isView(snapshot) || snapshot instanceof ArrayBuffer ? new Blob([snapshot]) : snapshot;
    const isPath = typeof source === 'string';
    if (!isPath && !(source instanceof Blob)) throw invalid('a snapshot must be a Blob or bytes, or in Node a path');
    await this.#inTurn(async () => {
      const blob = isPath ? await runtime.openFile(source) : source;
      await this.#call({ kind: 'import', name: isPath ? source : 'the snapshot', snapshot: blob, replace });
    });
  }

  /** Waits for the calls so far, and frees the index's memory. What they have stored is safe without this. */
  close(): Promise<void> {
    const free = (): Promise<unknown> => this.#connection.call({ kind: 'close' }).catch(() => {});
    this.#closing ??= this.#inTurn(free).then(this.#connection.end);
    return this.#closing;
  }
}
