// Ranks the sentences of a text by how near their meaning is to a query's.

import type { Model } from 'lanecast';
import { button, byId, field, makeBar, onSubmit } from './dom.js';
import { OwnModel } from './own-model.js';

const [SHOWN, BATCH] = [10, 256];

const known = new WeakMap<Model, Map<string, number[]>>();

function sentences(text: string): string[] {
  const segments = new Intl.Segmenter(undefined, { granularity: 'sentence' }).segment(text);
  return [...new Set(Array.from(segments, ({ segment }) => segment.trim()))].filter(Boolean);
}

const dot = (a: number[], b: number[]): number => a.reduce((sum, x, at) => sum + x * (b[at] ?? 0), 0);
const cosine = (a: number[], b: number[]): number => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

async function rank(model: Model): Promise<HTMLElement[]> {
  const [query, texts] = [field('query').value, sentences(field('passages').value)];
  const vectors = known.get(model) ?? new Map<string, number[]>();
  known.set(model, vectors);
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
  const embedder = new OwnModel(byId('search-loading'), byId('search-error'));

  async function search(): Promise<void> {
    if (button('find').ariaBusy === 'true') return;
    button('find').ariaBusy = 'true';
    const matches = await embedder.use(field('embedder').value.trim(), {}, search, rank);
    byId('matches').replaceChildren(...(matches ?? []));
    button('find').ariaBusy = 'false';
  }
  onSubmit('searcher', search);
}
