// The models that this browser has stored.

import { type CachedModel, cache } from 'lanecast';
import { byId, make, makeButton } from './dom.js';
import { reporting } from './errors.js';
import { size } from './units.js';

function entry({ model, bytes }: CachedModel): HTMLElement {
  const remove = makeButton('Delete', async () => {
    await showStorage(() => cache.remove(model));
    byId('stored').focus();
  });
  remove.ariaLabel = `Delete ${model}`;
  return make('li', '', make('div', '', make('p', '', model), make('p', 'muted', size(bytes))), remove);
}

export function showStorage(before?: () => Promise<unknown>): Promise<void> {
  return reporting(byId('storage-error'), async () => {
    await before?.();
    const models = await cache.list();
    const total = size(models.reduce((sum, { bytes }) => sum + bytes, 0));
    byId('stored').textContent = models.length
      ? `This browser keeps ${total} of weights, so that they are downloaded only once.`
      : 'No model is stored in this browser.';
    byId('cached').replaceChildren(...models.map(entry));
  });
}
