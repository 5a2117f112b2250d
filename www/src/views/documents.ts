// Answers questions from the visitor's documents, and shows the passages that it went by.

import type { Model } from 'lanecast';
import { addDocument, EMBEDDER, findPassages, listDocuments, readText, removeDocument } from '../models/library.js';
import { chatModel, chatSlot, Slot } from '../models/slot.js';
import { byId, field, hasKeyboard, make, makeButton, onPick, onSubmit } from '../ui/dom.js';
import { explain, Refusal } from '../ui/errors.js';
import { Job } from '../ui/job.js';
import { Reply } from '../ui/reply.js';
import { onShow } from '../ui/tabs.js';
import { count } from '../ui/units.js';

const SOURCES = 3;
const MOST_TOKENS = 256;

const job = new Job('documents-job', 'add-documents', 'ask');
const embedder = new Slot('embed', job);
let writer: Model | undefined;

function entry([file, passages]: [string, number]): HTMLElement {
  const remove = makeButton('Remove', () =>
    job.run(`Removing ${file}…`, async () => {
      await removeDocument(file);
      byId('found').hidden = true;
      await showDocuments();
      byId('add-documents').focus();
    }),
  );
  remove.ariaLabel = `Remove ${file}`;
  return make('li', '', make('p', '', `${file} `, make('span', 'muted', count(passages, 'passage'))), remove);
}

async function showDocuments(): Promise<void> {
  byId('library').replaceChildren(...[...(await listDocuments())].map(entry));
}

async function store(files: File[]): Promise<void> {
  // One that is no text must not keep the others out.
  const refusals: Refusal[] = [];
  for (const file of files) {
    const text = await readText(file).catch((thrown) => void refusals.push(explain(thrown)));
    if (!text) continue;
    await embedder.use(EMBEDDER, {}, (model) => {
      job.say(`Reading ${file.name}…`);
      return addDocument(model, file.name, text, job);
    });
    await showDocuments();
  }
  const [first] = refusals;
  if (first) throw new Refusal(refusals.map(({ message }) => message).join(' '), first.remedy);
}

/** It waits for the work that is running. */
export async function addDocuments(files: File[]): Promise<void> {
  while (job.isRunning) await job.ended();
  await job.run(
    'Reading…',
    () => store(files),
    () => addDocuments(files),
  );
}

async function answer(question: string): Promise<void> {
  byId('found').hidden = true;
  if ((await listDocuments()).size === 0) throw new Refusal('There are no documents yet.', 'Add a text file first.');
  const passages = await embedder.use(EMBEDDER, {}, (model) => {
    job.say('Searching…');
    return findPassages(model, question, SOURCES, job);
  });
  const reply = new Reply();
  byId('answer').replaceChildren(make('p', 'user', question), reply.element);
  byId('sources').replaceChildren(...passages.map(({ file, text }) => make('li', '', make('b', '', file), ` ${text}`)));
  byId('found').hidden = false;
  byId('found').scrollIntoView();

  const content = `${passages.map(({ text }) => text).join('\n\n')}\n\nAnswer from the text above: ${question}`;
  writer = chatModel();
  const request = { messages: [{ role: 'user', content }], temperature: 0, max_tokens: MOST_TOKENS } as const;
  await reply.write(writer, request, job).finally(() => {
    writer = undefined;
  });
}

export function setUpDocuments(): void {
  const ask = (): void => byId<HTMLFormElement>('asker').requestSubmit();
  onSubmit('asker', () => {
    if (!hasKeyboard()) byId('ask').focus();
    return job.run('Searching…', () => answer(field('question').value.trim()), ask);
  });
  onPick('add-documents', { multiple: true }, addDocuments);
  onShow('documents', () => showDocuments().catch((thrown) => job.isRunning || job.fail(thrown)));
  chatSlot.onChange(() => writer && job.stop());
}
