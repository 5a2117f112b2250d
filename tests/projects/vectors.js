// What tests/test_vectors.py does with an index, the same in a page and in Node.

import { LanecastError, VectorIndex } from 'lanecast/vectors';

export { VectorIndex };

export const failure = (promise) =>
  promise.then(
    () => 'it succeeded',
    (error) => (error instanceof LanecastError ? `${error.code}: ${error.message}` : `foreign ${error}`),
  );

export const bytesOf = async (blob) => [...new Uint8Array(await blob.arrayBuffer())];

/** Changes an index, opens it again, and searches it and a copy that was made from its snapshot. */
export async function search({ name, options, batches, removed, queries, filter }) {
  const first = await VectorIndex.open(name, options);
  // Calls run in their order, though nothing waits for them.
  const calls = Promise.all([...batches.map((batch) => first.add(batch)), first.remove(removed)]);
  await first.close();
  const index = await VectorIndex.open(name, { backend: options.backend });
  const snapshot = await index.export();
  const copy = await VectorIndex.open(`${name} copy`, options);
  await copy.import(snapshot);
  const each = (own, more) => Promise.all(queries.map((query) => own.search(Float32Array.from(query), more)));
  const found = {
    removed: (await calls).at(-1),
    sizes: [first.size, index.size, copy.size],
    settings: [index.dimensions, index.storage, index.metric],
    hits: await each(index),
    ofCopy: await each(copy),
    filtered: await each(index, { k: 3, filter }),
    byFunction: await each(index, { k: 3, filter: (metadata) => metadata?.year >= filter.year.$gte }),
    ids: (await index.ids(filter)).sort(),
    snapshot: await bytesOf(snapshot),
  };
  await Promise.all([index.close(), copy.close()]);
  return JSON.parse(JSON.stringify(found));
}

/** Adds pairs of entries one pair at a time, and removes every other pair. It tells `report` what has resolved. */
export async function write(name, writer, rounds, report = () => {}) {
  const index = await VectorIndex.open(name, { dimensions: 2 });
  const pair = (round) => ['a', 'b'].map((side) => `${writer} ${round} ${side}`);
  for (let round = 0; round < rounds; round++) {
    await index.add(pair(round).map((id) => ({ id, vector: [1, round] })));
    await report(`added ${writer} ${round}`);
    if (round % 2 === 0) continue;
    await index.remove(pair(round - 1));
    await report(`removed ${writer} ${round - 1}`);
  }
  await index.close();
}

export async function idsOf(name) {
  const index = await VectorIndex.open(name);
  return index.ids().finally(() => index.close());
}

/** What each bad call is refused with, and then whether the index is as it was. */
export async function refusals({ name, snapshots }) {
  const index = await VectorIndex.open(name, { dimensions: 2 });
  await index.add([{ id: 'kept', vector: [1, 2] }]);
  const before = await bytesOf(await index.export());
  const add = (bad) =>
    index.add([
      { id: 'kept', vector: [3, 4] },
      { id: 'a', vector: [1, 1], ...bad },
    ]);
  const circle = {};
  circle.self = circle;
  const calls = {
    short: add({ vector: [1] }),
    nan: add({ vector: [1, Number.NaN] }),
    huge: add({ vector: new Float64Array([1e39, 1]) }),
    nulls: add({ vector: [null, 1] }),
    halves: add({ vector: new Uint16Array(2) }),
    zeros: add({ vector: [0, 0] }),
    number: add({ id: 1 }),
    surrogate: add({ id: '\ud800' }),
    misspelt: add({ metdata: {} }),
    infinite: add({ metadata: { year: 1 / 0 } }),
    set: add({ metadata: { tags: new Set('a') } }),
    circle: add({ metadata: circle }),
    single: index.add({ id: 'a', vector: [1, 1] }),
    string: index.remove('kept'),
    longQuery: index.search([1, 2, 3]),
    nanQuery: index.search([Number.NaN, 1]),
    k: index.search([1, 2], { k: 1.5 }),
    bareK: index.search([1, 2], 5),
    undefined: index.search([1, 2], { filter: { user: undefined } }),
    operator: index.search([1, 2], { filter: { year: { $above: 1 } } }),
    async: index.search([1, 2], { filter: async () => false }),
    object: index.import({}),
    unnamed: VectorIndex.open(''),
    absent: VectorIndex.open(`${name} absent`),
    dimensions: VectorIndex.open(name, { dimensions: 3 }),
    storage: VectorIndex.open(name, { storage: 'q5' }),
    option: VectorIndex.open(name, { dimension: 2 }),
  };
  for (const [key, bytes] of Object.entries(snapshots)) {
    calls[key] = index.import(Uint8Array.from(bytes), { replace: true });
  }
  const settled = Object.entries(calls).map(async ([key, call]) => [key, await failure(call)]);
  const found = Object.fromEntries(await Promise.all(settled));
  const isSame = String(before) === String(await bytesOf(await index.export()));
  await VectorIndex.delete(name);
  found.deleted = await failure(index.search([1, 2]));
  await Promise.all([index.close(), index.close()]);
  found.closed = await failure(index.search([1, 2]));
  return [found, isSame];
}
