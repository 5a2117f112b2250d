// The visitor's documents, as passages in a vector index that the browser keeps.

import type { Model } from 'lanecast';
import { VectorIndex } from 'lanecast/vectors';
import { Refusal } from '../ui/errors.js';
import type { Job } from '../ui/job.js';
import { size } from '../ui/units.js';
import { embed } from './embed.js';

export type Passage = { file: string; text: string };

/** Stored vectors can be compared only with those of the same model, so the index is named after it. */
export const EMBEDDER = 'sentence-transformers/all-MiniLM-L6-v2';
const INDEX = { name: 'demo-all-MiniLM-L6-v2', dimensions: 384 };

const MOST_BYTES = 16e6;

let opened: Promise<VectorIndex<Passage>> | undefined;

function index(): Promise<VectorIndex<Passage>> {
  opened ??= VectorIndex.open<Passage>(INDEX.name, { dimensions: INDEX.dimensions, storage: 'q8' }).catch((thrown) => {
    opened = undefined;
    throw thrown;
  });
  return opened;
}

/** Unlike `file.text()`, this reads UTF-16 too. */
export async function readText(file: File): Promise<string> {
  if (file.size > MOST_BYTES) throw new Refusal(`${file.name} is over ${size(MOST_BYTES)}.`, 'Add a part of it.');
  const reader = new FileReader();
  reader.readAsText(file);
  await new Promise((resolve) => reader.addEventListener('loadend', resolve));
  const text = reader.result;
  if (typeof text !== 'string') throw new Refusal(`${file.name} cannot be read.`, 'Add files, and not their folder.');
  if (/^(%PDF|\{\\rtf)|[\0\uFFFD]/.test(text)) {
    throw new Refusal(`${file.name} is not plain text in UTF-8.`, 'Save it as that. PDF and Word files are not read.');
  }
  if (!text.trim()) throw new Refusal(`${file.name} is empty.`, 'Add a file that has text.');
  return text;
}

/** Each file's name, with its number of passages. */
export async function listDocuments(): Promise<Map<string, number>> {
  const counts = new Map<string, number>();
  for (const id of (await (await index()).ids()).sort()) {
    const file = id.slice(0, id.lastIndexOf('#'));
    counts.set(file, (counts.get(file) ?? 0) + 1);
  }
  return counts;
}

/** It replaces a document of the same name. Nothing is stored until all of it is embedded. */
export async function addDocument(model: Model, file: string, content: string, job: Job): Promise<void> {
  const chunks = await model.split(content, { maxTokens: 100, overlap: 25, signal: job.signal });
  const texts = chunks.map(({ text }) => text);
  const vectors = await embed(model, texts, 'document', job);
  const entries = texts.map((text, at) => ({
    id: `${file}#${at}`,
    vector: vectors[at] ?? [],
    metadata: { file, text },
  }));
  const store = await index();
  await store.add(entries);
  const current = new Set(entries.map(({ id }) => id));
  await store.remove((await store.ids({ file })).filter((id) => !current.has(id)));
}

export async function removeDocument(file: string): Promise<void> {
  const store = await index();
  await store.remove(await store.ids({ file }));
}

/** The best first. */
export async function findPassages(model: Model, question: string, k: number, job: Job): Promise<Passage[]> {
  const [vector = []] = await embed(model, [question], 'query', job);
  return (await (await index()).search(vector, { k })).map(({ metadata }) => metadata as Passage);
}
