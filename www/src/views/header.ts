// Names the chat model, what it runs on, and the memory that it holds.

import type { Model } from 'lanecast';
import { chatSlot } from '../models/slot.js';
import { byId } from '../ui/dom.js';
import { size } from '../ui/units.js';

const EVERY = 500;

async function watchMemory(model: Model): Promise<void> {
  for (;;) {
    const now = await model.inspect().catch(() => undefined);
    if (!now || model !== chatSlot.model) return;
    const wasm = `${size(now.wasm_bytes)} wasm`;
    byId('memory').textContent = now.gpu_bytes > 0 ? `${size(now.gpu_bytes)} GPU + ${wasm}` : `${wasm} memory`;
    await new Promise((resolve) => setTimeout(resolve, EVERY));
  }
}

export function setUpHeader(): void {
  chatSlot.onChange(() => {
    const { model, name } = chatSlot;
    byId('current-name').textContent = byId('current').title = model ? name : 'No chat model';
    byId('current-device').textContent = model ? ` on the ${model.device.backend === 'cpu' ? 'CPU' : 'GPU'}` : '';
    byId('memory').replaceChildren();
    if (model) void watchMemory(model);
  });
}
