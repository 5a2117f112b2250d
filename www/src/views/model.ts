// Chooses and loads the chat model.

import type { LoadOptions } from 'lanecast';
import { chatSlot, probed } from '../models/slot.js';
import { amountOf, storedModels, uses } from '../models/stored.js';
import { nameOf, SUGGESTIONS } from '../models/suggestions.js';
import { byId, field, hasKeyboard, make, makeButton, onPick, onSubmit } from '../ui/dom.js';
import { isShown, onShow, show } from '../ui/tabs.js';
import { size } from '../ui/units.js';

const { job } = chatSlot;

/** It takes the place of a load that is running. */
export async function openChatModel(source: string | File[]): Promise<void> {
  await job.stop();
  if (typeof source === 'string') field('source').value = source;
  const work = async (): Promise<void> => {
    job.focus();
    await chatSlot.load(source, { quantize: field('quantize').value as LoadOptions['quantize'] });
    if (!isShown('model') && !isShown('storage')) return;
    show('chat');
    byId(hasKeyboard() ? 'prompt' : 'chat-tab').focus();
  };
  // After a failure, the name may have been corrected.
  const again = typeof source === 'string' ? () => byId<HTMLFormElement>('loader').requestSubmit() : undefined;
  await job.run('Loading…', work, again, () => openChatModel(source));
  if (!isShown('model')) return;
  await showCards();
  // An error's bar may have taken the place of the field that has to be corrected.
  if (job.hasFailed) field('source').scrollIntoView({ block: 'nearest' });
}

function card(source: string, note: string, figure: string): HTMLElement {
  const element = makeButton('', () => openChatModel(source));
  element.append(make('b', '', nameOf(source)), make('span', 'figure', figure), make('span', 'muted', note));
  return element;
}

async function showCards(): Promise<void> {
  // Listing the cache fetches the engine, which a first visit does not need yet.
  const stored = uses().length > 0 ? await storedModels().catch(() => []) : [];
  const cards = stored.flatMap((model) =>
    model.use?.task === 'generate' ? card(model.use.source, amountOf(model), model.isPartial ? 'Resume' : 'Load') : [],
  );
  byId('stored-heading').hidden = cards.length === 0;
  byId('stored-cards').replaceChildren(...cards);
}

async function showProblems(): Promise<void> {
  const { problems, backend } = await probed;
  byId('problems').append(...problems.map(({ message }) => make('p', '', message)));
  const update = (): void => {
    byId('on-cpu').hidden = backend !== 'cpu' || field('backend').value !== 'cpu';
  };
  field('backend').addEventListener('change', update);
  update();
  byId('problems').hidden = problems.length === 0;
}

export function setUpModel(): void {
  void showProblems();
  byId('suggestions').append(...SUGGESTIONS.map(({ source, note, bytes }) => card(source, note, `↓ ${size(bytes)}`)));
  field('source').value = new URLSearchParams(location.search).get('model') ?? '';
  onSubmit('loader', () => openChatModel(field('source').value.trim()));
  onPick('open-model', { multiple: true }, openChatModel);
  onShow('model', showCards);
}
