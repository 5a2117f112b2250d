import type { Benchmark } from './bench-types.js';
import type { Engine, Loaded, NamedBytes, Pull, Report, Source, Sources, Training, TrainingStep } from './engine.js';
import { disposed } from './error.js';
import type { Inspection } from './inspection.js';
import { abortable } from './signals.js';
import { canShare, starter } from './starter.js';
import init, * as wasm from './wasm/lanecast.js';

const start = starter(init, () => new URL('./wasm/lanecast_bg.wasm', import.meta.url), canShare);

export async function started(): Promise<typeof wasm> {
  await start();
  return wasm;
}

/** Runs the wasm module in the calling context. */
export class WasmEngine implements Engine {
  #model: wasm.ModelHandle | undefined;

  async load(
    { model, mmproj, draft, lora }: Sources,
    request: string,
    onReport: (report: Report) => void,
    signal: AbortSignal,
  ): Promise<Loaded> {
    await start();
    this.#model = await abortable(signal, (cancel) => wasm.load(model, mmproj, draft, lora, request, onReport, cancel));
    return this.#model.describe();
  }

  create(
    request: string,
    pull: Pull | undefined,
    onChunk: (chunk: string) => void,
    signal: AbortSignal,
  ): Promise<string> {
    return abortable(signal, (cancel) => this.#loaded().create(request, pull, onChunk, cancel));
  }

  setLora(source: Source | undefined, signal: AbortSignal): Promise<void> {
    return abortable(signal, (cancel) => this.#loaded().setLora(source, cancel));
  }

  async finetune(
    { sources, request, training, lines }: Training,
    onUpdate: (update: Report | TrainingStep) => void,
    signal?: AbortSignal,
  ): Promise<NamedBytes[]> {
    await start();
    return abortable(signal, (cancel) =>
      wasm.finetune(sources.model, sources.lora, request, training, lines, onUpdate, cancel),
    );
  }

  bench(request: string, signal: AbortSignal): Promise<Benchmark> {
    return abortable(signal, (cancel) => this.#loaded().bench(request, cancel));
  }

  async inspect(): Promise<Inspection> {
    return this.#loaded().inspect();
  }

  #loaded(): wasm.ModelHandle {
    if (!this.#model) throw disposed();
    return this.#model;
  }

  async dispose(): Promise<void> {
    this.#model?.free();
    this.#model = undefined;
  }
}
