// Makes the engine's answers to OpenAI's requests into promises and streams.

import { hasFiles, withBase64 } from './attachments.js';
import { aborted } from './error.js';
import { toJson } from './json.js';
import type { RequestOptions } from './openai-types.js';
import type { Queue } from './queue.js';

export type Endpoint =
  | 'chat'
  | 'completions'
  | 'prefill'
  | 'embeddings'
  | 'rerank'
  | 'classify'
  | 'transcriptions'
  | 'translations'
  | 'speech'
  | 'clauses'
  | 'tokenize'
  | 'detokenize'
  | 'count';

type Run = (onChunk: (chunk: string) => void, left?: AbortSignal) => Promise<string>;

export async function create(
  queue: Queue,
  endpoint: Endpoint,
  body: object | undefined,
  options?: RequestOptions,
): Promise<unknown> {
  // A request without files keeps its place among other calls.
  return send(queue, endpoint, hasFiles(body) ? await withBase64(body, options?.signal) : (body ?? {}), options);
}

/** The engine takes the pieces of `file` as it needs them. */
export async function send(
  queue: Queue,
  endpoint: Endpoint,
  body: object,
  options: RequestOptions | undefined,
  file?: AsyncGenerator<Uint8Array>,
): Promise<unknown> {
  const signal = options?.signal;
  const request = toJson({ endpoint, body }, { keepNull: true });
  const pull = file && (async (): Promise<Uint8Array | undefined> => (await file.next()).value);
  const run: Run = (onChunk, left) => {
    const onUpdate = (json: string): void =>
      json.startsWith('{"progress":') ? options?.onProgress?.(JSON.parse(json).progress) : onChunk(json);
    return queue
      .run((engine, call) => engine.create(request, pull, onUpdate, call), [signal, left])
      .finally(() => void file?.return(undefined));
  };
  return endpoint === 'speech' || Object(body).stream ? stream(run, signal) : JSON.parse(await run(() => {}));
}

/** Resolves at the first chunk, so that a request that cannot start rejects here and not in the loop. */
async function stream(run: Run, signal: AbortSignal | undefined): Promise<AsyncIterable<unknown>> {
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
  const reply = run(arrive, left.signal);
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
