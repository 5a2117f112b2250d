// Makes the engine's answers to OpenAI's requests into promises and streams.

import { aborted } from './error.js';
import { hasImages, withDataUrls } from './images.js';
import { toJson } from './json.js';
import type { RequestOptions } from './openai-types.js';
import type { Queue } from './queue.js';

export type Endpoint = 'chat' | 'completions' | 'embeddings';

export async function create(
  queue: Queue,
  endpoint: Endpoint,
  body: { stream?: unknown } | undefined,
  options?: RequestOptions,
): Promise<unknown> {
  // A request without images keeps its place among other calls.
  const plain = hasImages(body) ? await withDataUrls(body, options?.signal) : body;
  const request = toJson({ endpoint, body: plain ?? {} }, { keepNull: true });
  if (body?.stream) return stream(queue, request, options?.signal);
  return JSON.parse(await queue.run((engine, call) => engine.create(request, () => {}, call), [options?.signal]));
}

/** Resolves at the first chunk, so that a request that cannot start rejects here and not in the loop. */
async function stream(queue: Queue, request: string, signal: AbortSignal | undefined): Promise<AsyncIterable<unknown>> {
  const left = new AbortController();
  const arrived: string[] = [];
  let wake = (): void => {};
  let ended = false;
  const arrive = (chunk: string): void => {
    arrived.push(chunk);
    wake();
  };
  const end = (): void => {
    ended = true;
    wake();
  };
  const reply = queue.run((engine, call) => engine.create(request, arrive, call), [signal, left.signal]);
  reply.then(end, end);
  const hasChunk = async (): Promise<boolean> => {
    if (arrived.length === 0 && !ended) {
      await new Promise<void>((resolve) => {
        wake = resolve;
      });
    }
    return arrived.length > 0 && !signal?.aborted;
  };

  async function* chunks(): AsyncGenerator<unknown> {
    try {
      while (await hasChunk()) yield JSON.parse(arrived.shift() as string);
      await reply;
      if (signal?.aborted) throw aborted();
    } finally {
      left.abort();
    }
  }
  if (!(await hasChunk())) await reply;
  return chunks();
}
