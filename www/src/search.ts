// Ranks the sentences of a text by how near their meaning is to a query's.

import type { Model } from 'lanecast';
import { button, byId, field, makeBar, onSubmit } from './dom.js';
import { reporting } from './errors.js';
import { Loading } from './loading.js';
import { backend } from './picker.js';

const [SHOWN, BATCH] = [10, 256];

interface Embedder {
  name: string;
  model: Model;
  vectors: Map<string, number[]>;
}

let embedder: Embedder | undefined;

function sentences(text: string): string[] {
  const segments = new Intl.Segmenter(undefined, { granularity: 'sentence' }).segment(text);
  return [...new Set(Array.from(segments, ({ segment }) => segment.trim()))].filter(Boolean);
}

const dot = (a: number[], b: number[]): number => a.reduce((sum, x, at) => sum + x * (b[at] ?? 0), 0);
const cosine = (a: number[], b: number[]): number => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

async function rank({ model, vectors }: Embedder, query: string, texts: string[]): Promise<HTMLElement[]> {
  const missing = [query, ...texts].filter((text) => !vectors.has(text));
  while (missing.length > 0) {
    const input = missing.splice(0, BATCH);
    const { data } = await model.embeddings.create({ input });
    for (const [index, text] of input.entries()) vectors.set(text, data[index]?.embedding ?? []);
  }
  const scored = texts.map((text) => ({ text, score: cosine(vectors.get(query) ?? [], vectors.get(text) ?? []) }));
  const best = scored.sort((a, b) => b.score - a.score).slice(0, SHOWN);
  return best.map(({ text, score }) => makeBar(text, score.toFixed(2), score));
}

export function setUpSearch(): void {
  const loading = new Loading(byId('search-loading'));

  async function search(): Promise<void> {
    if (button('find').ariaBusy === 'true') return;
    button('find').ariaBusy = 'true';
    const name = field('embedder').value.trim();
    if (embedder?.name !== name) {
      await embedder?.model.dispose();
      const model = await loading.run(name, name, { backend: backend() }, search);
      embedder = model && { name, model, vectors: new Map() };
    }
    const [ready, texts] = [embedder, sentences(field('passages').value)];
    const matches = ready && (await reporting(byId('search-error'), () => rank(ready, field('query').value, texts)));
    byId('matches').replaceChildren(...(matches ?? []));
    // It may be lost, or no embedding model. The next search loads it again, from the cache.
    if (ready && !matches) ready.name = '';
    button('find').ariaBusy = 'false';
  }
  onSubmit('searcher', search);
}
