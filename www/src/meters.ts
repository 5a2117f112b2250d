// The live figures beside the chat.

import type { Model } from 'lanecast';
import { byId } from './dom.js';
import { size } from './units.js';

const EVERY = 500;

export function showRate(tokensPerSecond: number): void {
  byId('rate').textContent = tokensPerSecond.toFixed(1);
}

/** Shows its memory until it is disposed. */
export async function watch(model: Model): Promise<void> {
  byId('rate').textContent = '–';
  for (;;) {
    const now = await model.inspect().catch(() => undefined);
    if (!now) return;
    byId('gpu-memory').textContent = size(now.gpu_bytes);
    byId('wasm-memory').textContent = size(now.wasm_bytes);
    await new Promise((resolve) => setTimeout(resolve, EVERY));
  }
}
