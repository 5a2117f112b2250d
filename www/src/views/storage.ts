// The models that this browser has stored, kept current while downloads run.

import { Slot } from '../models/slot.js';
import { amountOf, deleteStored, onStoredChange, type StoredModel, storedModels } from '../models/stored.js';
import { byId, make, makeButton } from '../ui/dom.js';
import { Job } from '../ui/job.js';
import { isShown, onShow } from '../ui/tabs.js';
import { size } from '../ui/units.js';
import { openChatModel } from './model.js';

const job = new Job('storage-job');
let listing = Promise.resolve();
let isQueued = false;
let shown = '';

async function remove(name: string): Promise<void> {
  job.say(`Deleting ${name}…`, null);
  await Slot.abandon(name);
  await deleteStored(name).finally(refresh);
  byId('stored').focus();
}

function entry({ name, use, isPartial }: StoredModel): HTMLElement {
  const load = makeButton(isPartial ? 'Resume' : 'Load', () => openChatModel(use?.source ?? name));
  load.ariaLabel = `${load.textContent} ${name}`;
  // The other views load their own.
  load.hidden = (use?.task ?? 'generate') !== 'generate';
  const deletion = makeButton('Delete', () => job.run('', () => remove(name)));
  deletion.ariaLabel = `Delete ${name}`;
  return make('li', '', make('div', '', make('p', '', name), make('p', 'muted')), load, deletion);
}

async function list(): Promise<void> {
  const models = await storedModels();
  const total = size(models.reduce((sum, { bytes }) => sum + bytes, 0));
  byId('stored').textContent = models.length
    ? `This browser keeps ${total} of models, so that they are downloaded only once.`
    : 'No model is stored in this browser.';
  // The rows stay while only their sizes change, so that a button keeps the focus.
  const key = JSON.stringify(models.map(({ bytes, ...others }) => others));
  if (key !== shown) byId('cached').replaceChildren(...models.map(entry));
  shown = key;
  const sizes = byId('cached').querySelectorAll('.muted');
  for (const [at, model] of models.entries()) sizes[at]?.replaceChildren(amountOf(model));
}

/** One listing at a time, so that an older one cannot end last. */
function refresh(): Promise<void> {
  if (isQueued) return listing;
  isQueued = true;
  listing = listing.then(() => {
    isQueued = false;
    return list().catch((thrown) => job.fail(thrown));
  });
  return listing;
}

export function setUpStorage(): void {
  onShow('storage', refresh);
  onStoredChange(() => isShown('storage') && refresh());
}
