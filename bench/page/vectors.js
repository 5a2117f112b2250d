// One engine of `python -m bench.vectors`. bench/vectors/engines.py says what `fill` and `ask` give.

import { create, insertMultiple, searchVector } from '@orama/orama';
import { VectorIndex } from 'lanecast/vectors';

const DIMENSIONS = 384;
const BATCH = 1000;
const SQLITE = '/peers/sqlite-vec-wasm-demo/sqlite3.mjs';

/**
 * @typedef {{ id: string, vector: Float32Array }} Entry
 * @typedef {object} Engine
 * @property {(batch: Entry[]) => unknown} add
 * @property {() => Promise<void>} [reopen]
 * @property {(query: Float32Array) => Promise<string[]>} search
 */

/** @type {Record<string, (storage: 'f32' | 'q8' | 'q4') => Promise<Engine>>} */
const ENGINES = {
  async lanecast(storage) {
    const name = crypto.randomUUID();
    const open = () => VectorIndex.open(name, { dimensions: DIMENSIONS, storage, backend: 'cpu' });
    let index = await open();
    return {
      add: (batch) => index.add(batch),
      async reopen() {
        await index.close();
        index = await open();
      },
      search: async (query) => (await index.search(query)).map(({ id }) => id),
    };
  },

  // The vectors have length 1, so its default, the Euclidean distance, ranks as the cosine does and costs less.
  async 'sqlite-vec'() {
    const sqlite = await (await import(SQLITE)).default();
    const database = new sqlite.oo1.DB(':memory:');
    database.exec(`create virtual table entries using vec0(vector float[${DIMENSIONS}])`);
    const insert = database.prepare('insert into entries (rowid, vector) values (?, ?)');
    const bytes = (/** @type {Float32Array} */ vector) => vector.slice().buffer;
    return {
      add: (batch) =>
        database.transaction(() => {
          for (const { id, vector } of batch) insert.bind([Number(id), bytes(vector)]).stepReset();
        }),
      search: async (query) =>
        database.selectValues('select rowid from entries where vector match ? and k = 10', [bytes(query)]),
    };
  },

  // It sorts all that pass its threshold. This one lets few pass, and still nearly always the best ten.
  async Orama() {
    const database = create({ schema: { vector: /** @type {const} */ (`vector[${DIMENSIONS}]`) } });
    return {
      add: (batch) =>
        insertMultiple(
          database,
          batch.map(({ id, vector }) => ({ id, vector: Array.from(vector) })),
        ),
      async search(value) {
        const vector = { value, property: 'vector' };
        const { hits } = await searchVector(database, { mode: 'vector', vector, similarity: 0.3, limit: 10 });
        return hits.map(({ id }) => id);
      },
    };
  },
};

/** @param {string} url */
async function vectors(url) {
  const all = new Float32Array(await (await fetch(url)).arrayBuffer());
  return Array.from({ length: all.length / DIMENSIONS }, (_, at) =>
    all.subarray(at * DIMENSIONS, (at + 1) * DIMENSIONS),
  );
}

/**
 * @param {Float32Array} vector
 * @param {number} places
 */
function rotated(vector, places) {
  const result = new Float32Array(DIMENSIONS);
  result.set(vector.subarray(places));
  result.set(vector.subarray(0, places), DIMENSIONS - places);
  return result;
}

/** @param {() => unknown} work */
async function seconds(work) {
  const start = performance.now();
  await work();
  return (performance.now() - start) / 1000;
}

/** @type {Engine} */
let engine;
const queries = await vectors('/data/queries');

/** @param {{ name: string, storage: 'f32' | 'q8' | 'q4', copies: number }} job */
export async function fill({ name, storage, copies }) {
  const all = await vectors('/data/vectors');
  const start = ENGINES[name];
  if (!start) throw new Error(`${name} is no engine`);
  engine = await start(storage);
  return seconds(async () => {
    for (let copy = 0; copy < copies; copy++) {
      for (let first = 0; first < all.length; first += BATCH) {
        const id = (/** @type {number} */ at) => String(copy * all.length + first + at);
        await engine.add(all.slice(first, first + BATCH).map((it, at) => ({ id: id(at), vector: rotated(it, copy) })));
      }
    }
  });
}

export const reopen = () => seconds(() => engine.reopen?.());

/** @param {number[]} chosen */
export async function ask(chosen) {
  const answers = [];
  for (const query of chosen.flatMap((at) => queries.slice(at, at + 1))) {
    /** @type {string[]} */
    let ids = [];
    const time = await seconds(async () => {
      ids = await engine.search(query);
    });
    answers.push([time, ids.map(Number)]);
  }
  return answers;
}
