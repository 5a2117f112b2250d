// Chooses and loads the chat model.

import { type LoadOptions, type Model, type ModelSource, probe } from 'lanecast';
import { isImage, isSound } from './attachments.js';
import { byId, field, make, makeButton, onSubmit } from './dom.js';
import { Loading } from './loading.js';
import { size } from './units.js';

const SUGGESTIONS = [
  { name: 'SmolLM2 135M', note: 'Quick, and runs anywhere', model: 'SmolLM2-135M-Instruct', bytes: 269e6 },
  { name: 'SmolVLM 256M', note: 'Answers about pictures', model: 'SmolVLM-256M-Instruct', bytes: 513e6 },
  { name: 'SmolLM2 360M', note: 'For phones with a GPU', model: 'SmolLM2-360M-Instruct', bytes: 724e6 },
  { name: 'SmolLM2 1.7B', note: 'The best answers', model: 'SmolLM2-1.7B-Instruct-GGUF', bytes: 1056e6 },
].map((suggestion) => ({ ...suggestion, model: `HuggingFaceTB/${suggestion.model}` }));

export const backend = (): LoadOptions['backend'] => field('backend').value as LoadOptions['backend'];

async function showProblems(): Promise<void> {
  const { problems, backend } = await probe();
  const lines = problems.map(({ message }) => make('p', '', message));
  if (backend === 'cpu') {
    field('backend').value = 'cpu';
    lines.unshift(make('p', '', make('b', '', 'Models will run on the CPU, which is slower than a GPU.')));
  }
  byId('problems').replaceChildren(...lines);
  byId('problems').hidden = lines.length === 0;
}

function suggest(): void {
  const input = field('model');
  const mark = (): void => {
    for (const [index, choice] of choices.entries())
      choice.ariaPressed = `${SUGGESTIONS[index]?.model === input.value}`;
  };
  const choices = SUGGESTIONS.map(({ name, note, model, bytes }) => {
    const choice = makeButton('', () => {
      input.value = model;
      mark();
    });
    choice.append(make('b', '', name), make('span', 'muted', size(bytes)), make('span', 'muted', note));
    return choice;
  });
  byId('suggestions').append(...choices);
  input.value = new URLSearchParams(location.search).get('model') ?? SUGGESTIONS[0]?.model ?? '';
  input.addEventListener('input', mark);
  mark();
}

function onFiles(take: (files: File[]) => void): void {
  const input = field('files');
  input.addEventListener('change', () => {
    if (input.files?.length) take([...input.files]);
    input.value = '';
  });
  // Anywhere in the page, since the browser would otherwise leave it for the file.
  for (const type of ['dragover', 'dragleave', 'drop'] as const) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes('Files')) return;
      event.preventDefault();
      byId('drop').classList.toggle('over', type === 'dragover');
      const files = [...event.dataTransfer.files].filter((file) => !isImage(file) && !isSound(file));
      if (type === 'drop' && files.length > 0) take(files);
    });
  }
}

/** `onModel` gets undefined before a model is disposed. */
export function setUpPicker(onModel: (model: Model | undefined) => void): void {
  const [loading, probed] = [new Loading(byId('loading')), showProblems()];
  let model: Model | undefined;

  async function open(name: string, source: ModelSource): Promise<void> {
    const previous = model;
    model = undefined;
    onModel(undefined);
    await Promise.all([previous?.dispose(), probed]);
    const options = { backend: backend(), quantize: field('quantize').value as LoadOptions['quantize'] };
    const loaded = await loading.run(name, source, options, () => open(name, source));
    if (!loaded) return;
    model = loaded;
    byId<HTMLDetailsElement>('picker').open = false;
    onModel(model);
  }

  suggest();
  onFiles((files) => open(files.map(({ name }) => name).join(', '), files));
  onSubmit('loader', () => {
    const name = field('model').value.trim();
    return open(name, name);
  });
}
