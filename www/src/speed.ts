// The benchmark, and its chart of kernels.

import type { Benchmark, Model } from 'lanecast';
import { button, byId, field, make, makeBar, onSubmit } from './dom.js';
import { reporting } from './errors.js';

type Kernels = NonNullable<Benchmark['profile']>['decode'];

let model: Model | undefined;
let running = new AbortController();

export function measureOn(next: Model | undefined): void {
  running.abort();
  model = next;
  button('measure').disabled = !model;
  byId('figures').replaceChildren();
}

function chart(title: string, kernels: Kernels): HTMLElement[] {
  const longest = Math.max(...kernels.map((it) => it.gpu_seconds), Number.MIN_VALUE);
  const bars = kernels.map(({ kernel, dispatches, gpu_seconds }) =>
    makeBar(`${kernel} × ${dispatches}`, `${(1000 * gpu_seconds).toFixed(2)} ms`, gpu_seconds / longest),
  );
  return [make('h2', '', title), make('ol', 'bars', ...bars)];
}

function figures({ prefill_tokens_per_second: prefill, decode_tokens_per_second: decode, profile }: Benchmark) {
  const figure = (name: string, rate: number): HTMLElement =>
    make('div', '', make('dt', '', name), make('dd', '', `${rate.toFixed(1)} tokens a second`));
  const charts = profile
    ? [...chart('GPU time for one token', profile.decode), ...chart('GPU time for the prompt', profile.prefill)]
    : [make('p', 'muted', 'Kernels are timed only on a GPU that has timestamps.')];
  return [make('dl', '', figure('Reading the prompt', prefill), figure('Writing the reply', decode)), ...charts];
}

async function hasTimestamps(): Promise<boolean> {
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: 'high-performance' });
  return adapter?.features.has('timestamp-query') ?? false;
}

async function measure(): Promise<void> {
  const measured = model;
  if (!measured || !button('stop-measuring').hidden) return;
  running = new AbortController();
  button('stop-measuring').hidden = false;
  byId('figures').replaceChildren(make('p', 'muted', 'Measuring…'));
  const workload = { prefill: field('prefill').valueAsNumber, decode: field('decode').valueAsNumber };
  const result = await reporting(byId('speed-error'), async () => {
    const profile = measured.device.backend === 'webgpu' && (await hasTimestamps());
    return measured.bench({ ...workload, profile }, { signal: running.signal });
  });
  byId('figures').replaceChildren(...(result ? figures(result) : []));
  button('stop-measuring').hidden = true;
}

export function setUpSpeed(): void {
  onSubmit('benchmark', measure);
  button('stop-measuring').addEventListener('click', () => {
    running.abort();
    button('measure').focus();
  });
}
