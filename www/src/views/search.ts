// Ranks the sentences of a text by how near their meaning is to a query's.

import type { Model } from 'lanecast';
import { embed } from '../models/embed.js';
import { Slot } from '../models/slot.js';
import { lastSource } from '../models/stored.js';
import { byId, entered, field, makeBar, onSubmit } from '../ui/dom.js';
import { Refusal } from '../ui/errors.js';
import { Job } from '../ui/job.js';
import { score } from '../ui/units.js';

const SHOWN = 10;

const job = new Job('search-job', 'find');
const embedder = new Slot('embed', job);

/** The vectors of the last search, since mostly only the query changes. */
let known = new Map<string, Float32Array | undefined>();

const dot = (a: Float32Array, b: Float32Array): number => a.reduce((sum, x, at) => sum + x * (b[at] ?? 0), 0);
const cosine = (a?: Float32Array, b?: Float32Array): number =>
  a && b ? dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b)) : 0;

async function rank(model: Model, text: string, query: string): Promise<HTMLElement[]> {
  job.say('Searching…');
  // A sentence is cut only where it would not fit beside the model's own tokens.
  const maxTokens = Math.min(256, Math.ceil(0.75 * model.context));
  const chunks = await model.split(text, { maxSentences: 1, maxTokens, signal: job.signal });
  const vectors = new Map(chunks.map(({ text }) => [text, known.get(text)]));
  const missing = [...vectors.keys()].filter((sentence) => !known.has(sentence));
  const embedded = await embed(model, missing, 'document', job);
  for (const [index, sentence] of missing.entries()) vectors.set(sentence, embedded[index]);
  known = vectors;
  const [wanted] = await embed(model, [query], 'query', job);
  const scored = [...vectors].map(([sentence, vector]) => ({ sentence, nearness: cosine(wanted, vector) }));
  const best = scored.sort((a, b) => b.nearness - a.nearness).slice(0, SHOWN);
  return best.map(({ sentence, nearness }) => makeBar(sentence, score(nearness), nearness));
}

async function search(): Promise<void> {
  const text = field('passages').value;
  const query = field('query').value;
  byId('matches').replaceChildren();
  if (!text.trim()) throw new Refusal('There is no text to search.', 'Type or paste some.');
  byId('matches').append(...(await embedder.use(entered('embedder'), {}, (model) => rank(model, text, query))));
  byId('matches').scrollIntoView({ block: 'nearest' });
}

export function setUpSearch(): void {
  field('embedder').value = lastSource('embed') ?? entered('embedder');
  embedder.onChange(() => known.clear());
  onSubmit('searcher', () => job.run('Searching…', search, () => byId<HTMLFormElement>('searcher').requestSubmit()));
}
