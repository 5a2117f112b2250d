// The benchmark, and its chart of kernels.

import type { Benchmark } from 'lanecast';
import { chatModel, chatSlot } from '../models/slot.js';
import { byId, field, make, makeBar, onSubmit } from '../ui/dom.js';
import { Job } from '../ui/job.js';

type Kernels = NonNullable<Benchmark['profile']>['decode'];

const job = new Job('speed-job', 'measure');

function chart(title: string, kernels: Kernels): HTMLElement[] {
  const longest = Math.max(...kernels.map((it) => it.gpu_seconds), Number.MIN_VALUE);
  const bars = kernels.map(({ kernel, dispatches, gpu_seconds }) =>
    makeBar(`${kernel} × ${dispatches}`, `${(1000 * gpu_seconds).toFixed(2)} ms`, gpu_seconds / longest),
  );
  return [make('h2', '', title), make('ol', 'bars', ...bars)];
}

function figures({
  prefill_tokens_per_second: prefill,
  decode_tokens_per_second: decode,
  profile,
}: Benchmark): HTMLElement[] {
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
  const model = chatModel();
  byId('figures').replaceChildren();
  const workload = { prefill: field('prefill').valueAsNumber, decode: field('decode').valueAsNumber };
  const profile = model.device.backend === 'webgpu' && (await hasTimestamps());
  byId('figures').append(...figures(await model.bench({ ...workload, profile }, { signal: job.signal })));
  byId('figures').firstElementChild?.scrollIntoView({ block: 'nearest' });
}

export function setUpSpeed(): void {
  onSubmit('benchmark', () => job.run('Measuring…', measure));
  chatSlot.onChange(async () => {
    byId('figures').replaceChildren();
    await job.reset();
  });
}
