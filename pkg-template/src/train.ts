// `lanecast/train`: trains a LoRA adapter on this device.

import type { Engine, TrainingStep } from './engine.js';
import { invalid, LanecastError, toError } from './error.js';
import type { LoadOptions, LoadProgress, ModelSource } from './index.js';
import { toJson } from './json.js';
import type { ChatMessage, Tool } from './openai-types.js';
import { reporting, start, toSource } from './start.js';
import { store } from './store.js';

/** Only the assistant's turns of a conversation are learned, and all of a text. */
export type Example = { messages: readonly ChatMessage[]; tools?: readonly Tool[] } | { text: string };

/** A loss is the mean over the tokens that are learned, in nats. */
export interface TrainingProgress {
  /** How many have been taken. The first report comes before a step, and tells where a run resumes. */
  step: number;
  steps: number;
  /** Of the step's examples. The first report has none. */
  loss: number | null;
  /** At the start, after each tenth of the steps, and only if examples are held out. */
  heldOutLoss: number | null;
  tokensPerSecond: number | null;
}

type Loading = 'backend' | 'baseline' | 'quantize' | 'hfEndpoint' | 'hfToken' | 'worker' | 'threads';

export interface FinetuneOptions extends Pick<LoadOptions, Loading> {
  /** The examples, or JSON Lines with one on each line. */
  data: Iterable<Example> | string | Blob;
  /** Default 8. */
  rank?: number;
  /** Default: three passes over the examples, and at least 60. */
  steps?: number;
  /** At its peak. Default 0.0005. */
  learningRate?: number;
  /** The examples of a step. Default 4. */
  batchSize?: number;
  /** How many examples are only measured. Default: a twentieth, up to 64. */
  heldOut?: number;
  /** For the adapter's start, and the order of the examples. Default 0. */
  seed?: number;
  /** The most tokens in an example. Default 2048. */
  context?: number;
  /** An adapter to start from. */
  lora?: ModelSource;
  /** `f32` keeps all arithmetic exact, and is slower. */
  kvCache?: 'f32' | 'f16';
  /** Whether a run with the same model, data and options goes on from its checkpoint. Default `true`. */
  resume?: boolean;
  /** The least time between two checkpoints. Default 30. */
  checkpointSeconds?: number;
  onProgress?: (progress: TrainingProgress) => void;
  /** Called as the model's bytes arrive. */
  onLoadProgress?: (progress: LoadProgress) => void;
  /** Pauses the run. The call rejects once its checkpoint is stored. */
  signal?: AbortSignal;
}

/** Resolves to the two files of a PEFT adapter, which `load` takes as its `lora`. */
export async function finetune(model: ModelSource, options: FinetuneOptions): Promise<File[]> {
  let engine: Engine | undefined;
  try {
    const { data, lora, onProgress, onLoadProgress, signal, ...settings } = options ?? {};
    const { rank, steps, learningRate, batchSize, heldOut, seed, resume, checkpointSeconds, ...loading } = settings;
    const training = toJson({ rank, steps, learningRate, batchSize, heldOut, seed, resume, checkpointSeconds });
    const sources = { model: toSource(model), lora: lora ? toSource(lora) : undefined };
    const lines = await toLines(data);
    let request: string;
    [engine, request] = await start(sources, loading);

    const onReport = reporting(onLoadProgress);
    const files = await engine.finetune(
      { sources, request, training, lines },
      (update) => ('kind' in update ? onReport(update) : onProgress?.(toProgress(update))),
      signal,
    );
    return files.map(([name, bytes]) => new File([bytes], name));
  } catch (thrown) {
    throw toError(thrown);
  } finally {
    await engine?.dispose();
  }
}

/** Removes those of all runs. They stay after a run has ended, so that it can give its adapter again. */
export async function removeCheckpoints(): Promise<void> {
  try {
    await store().remove('training');
  } catch (thrown) {
    throw new LanecastError('IO', toError(thrown).message);
  }
}

async function toLines(data: FinetuneOptions['data']): Promise<Uint8Array> {
  if (data instanceof Blob) return new Uint8Array(await data.arrayBuffer());
  if (typeof data === 'string') return new TextEncoder().encode(data);
  if (!data?.[Symbol.iterator]) throw invalid('data is a list of examples, or JSON Lines as a string or a Blob');
  return toLines(Array.from(data, (example) => toJson(example ?? null, { keepNull: true })).join('\n'));
}

function toProgress({ step, steps, loss, held_out_loss, tokens, seconds }: TrainingStep): TrainingProgress {
  return { step, steps, loss, heldOutLoss: held_out_loss, tokensPerSecond: loss === null ? null : tokens / seconds };
}
