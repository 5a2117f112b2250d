// Runs the calls of one index on the wasm module.

import { LanecastError } from '../error.js';
import { starter } from '../starter.js';
import init, { type IndexHandle, openIndex } from '../wasm/vectors.js';
import type { Batch, Call, Outcome } from './calls.js';
import type { Place, Sink } from './place.js';

const start = starter(init, () => new URL('../wasm/vectors_bg.wasm', import.meta.url));

const READING: Call['kind'][] = ['search', 'ids', 'export'];

/** The module takes one entry at a time, so that a large batch never has to fit in its memory. */
function items({ ids, vectors, metadata }: Batch): object {
  const dimensions = vectors.length / ids.length;
  return {
    length: ids.length,
    id: (index: number) => ids[index],
    vector: (index: number) => vectors.subarray(index * dimensions, (index + 1) * dimensions),
    metadata: (index: number) => metadata[index],
  };
}

function run(handle: IndexHandle, call: Call, write: Sink['write'] | undefined): Promise<unknown> {
  switch (call.kind) {
    case 'add':
      return handle.add(items(call.batch));
    case 'remove':
      return handle.remove(call.ids);
    case 'search':
      return handle.search(call.vector, call.k, call.filter);
    case 'ids':
      return handle.ids(call.filter);
    case 'import':
      return handle.importFrom(call.name, call.snapshot, call.replace);
    default:
      return handle.exportTo({ write });
  }
}

export function engine(locate: (name: string) => Place): (call: Call, write?: Sink['write']) => Promise<Outcome> {
  let place: Place;
  let handle: IndexHandle;
  return async (call, write) => {
    switch (call.kind) {
      case 'open':
        place = locate(call.name);
        await start();
        handle = await place.hold('exclusive', () => openIndex(call.name, place, call.options));
        return { value: handle.settings(), size: handle.size() };
      case 'delete':
        place = locate(call.name);
        await place.hold('exclusive', () =>
          place.delete().catch((thrown) => Promise.reject(new LanecastError('IO', `${call.name}: ${thrown.message}`))),
        );
        return { value: undefined, size: 0 };
      case 'close':
        return { value: handle.free(), size: 0 };
      default: {
        const mode = READING.includes(call.kind) ? 'shared' : 'exclusive';
        const value = await place.hold(mode, () => run(handle, call, write));
        return { value, size: handle.size() };
      }
    }
  };
}
