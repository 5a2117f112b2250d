// Answers questions about the visitor's documents, which never leave the device.

import { load } from 'lanecast';
import { VectorIndex } from 'lanecast/vectors';

type Passage = { file: string; text: string };

const find = <Found extends Element = HTMLInputElement>(selector: string) => document.querySelector(selector) as Found;
const say = (text: string): void => find('[role=status]').replaceChildren(text);
const onProgress = ({ loaded, total }: { loaded: number; total: number }): void => say(`${loaded} of ${total}`);

say('Loading');
addEventListener('unhandledrejection', ({ reason }) => say(String(reason)));
const index = await VectorIndex.open<Passage>('documents', { dimensions: 384, storage: 'q8' });
const embedder = await load('sentence-transformers/all-MiniLM-L6-v2', { onProgress });
const reranker = await load('cross-encoder/ms-marco-MiniLM-L6-v2', { onProgress });
const writer = await load('HuggingFaceTB/SmolLM2-360M-Instruct', { quantize: 'q8_0', onProgress });

async function store(file: File): Promise<void> {
  const chunks = await embedder.split(await file.text(), { maxTokens: 100, overlap: 25 });
  const stale = new Set(await index.ids({ file: file.name }));
  while (chunks.length > 0) {
    const batch = chunks.splice(0, 256).map(({ start, text }) => ({ id: `${file.name}#${start}`, text }));
    const input = batch.map(({ text }) => text);
    const { data } = await embedder.embeddings.create({ input, prompt_name: 'document' }, { onProgress });
    await index.add(
      batch.map(({ id, text }, at) => ({ id, vector: data[at]?.embedding ?? [], metadata: { file: file.name, text } })),
    );
    for (const { id } of batch) stale.delete(id);
  }
  await index.remove([...stale]);
}

async function answer(query: string): Promise<void> {
  const { data } = await embedder.embeddings.create({ input: query, prompt_name: 'query' });
  const found = (await index.search(data[0].embedding, { k: 20 })).map(({ metadata }) => metadata as Passage);
  const { results } = await reranker.rerank({ query, documents: found.map(({ text }) => text), top_n: 2 });
  const best = results.map((result) => found[result.index] as Passage);
  const cite = ({ file, text }: Passage) =>
    Object.assign(document.createElement('li'), { textContent: `${file}: ${text}` });
  find('ol').replaceChildren(...best.map(cite));

  const content = `${best.map(({ text }) => text).join('\n\n')}\n\nAnswer from the text above: ${query}`;
  const request = { messages: [{ role: 'user', content }], temperature: 0, max_tokens: 200, stream: true } as const;
  find('output').replaceChildren();
  for await (const { choices } of await writer.chat.completions.create(request)) {
    find('output').append(choices[0]?.delta.content ?? '');
  }
}

async function busy(work: () => Promise<void>): Promise<void> {
  find('fieldset').disabled = true;
  say('Working');
  await work().finally(() => find('fieldset').removeAttribute('disabled'));
  say(`${index.size} passages are stored`);
}

find('[name=files]').onchange = () =>
  busy(async () => {
    for (const file of find('[name=files]').files ?? []) await store(file);
  });
find('form').onsubmit = (event) => {
  event.preventDefault();
  busy(() => answer(find('[name=question]').value));
};
await busy(async () => {});
