// Translates between OpenAI's chat completions and the engine.

import type {
  ChatCompletion,
  ChatCompletionChunk,
  ChatMessage,
  ChatRequest,
  RequestOptions,
  Usage,
} from './chat-types.js';
import type { Reply } from './engine.js';
import { aborted, invalid } from './error.js';
import { toJson } from './json.js';
import type { Queue } from './queue.js';

/** Fields of OpenAI's that we lack, and the value at which each asks for nothing. Any other value is refused. */
const NEUTRAL = new Map<string, unknown>([
  ['n', 1],
  ['frequency_penalty', 0],
  ['presence_penalty', 0],
  ['logprobs', false],
]);

type Heading = Pick<ChatCompletion, 'id' | 'created' | 'model'>;

export async function createCompletion(
  queue: Queue,
  model: string,
  request: ChatRequest,
  options?: RequestOptions,
): Promise<ChatCompletion | AsyncIterable<ChatCompletionChunk>> {
  const json = toEngineRequest(request);
  const heading = {
    id: `chatcmpl-${Math.random().toString(36).slice(2)}`,
    created: Math.floor(Date.now() / 1000),
    model,
  };
  if (request.stream) return stream(queue, json, heading, request.stream_options?.include_usage, options?.signal);
  const reply = await queue.run((engine, call) => engine.chat(json, () => {}, call), [options?.signal]);
  const message = { role: 'assistant', content: reply.text } as const;
  return {
    ...heading,
    object: 'chat.completion',
    choices: [{ index: 0, message, logprobs: null, finish_reason: reply.finish_reason }],
    usage: toUsage(reply),
  };
}

function toEngineRequest(request: ChatRequest): string {
  if (!Array.isArray(request?.messages)) throw invalid('messages must be a list');
  const {
    messages,
    stream: _stream,
    stream_options: _options,
    model: _model,
    max_completion_tokens,
    stop,
    ...rest
  } = request;
  const asked = Object.entries(rest).filter(([name, value]) => NEUTRAL.get(name) !== value);
  const options = {
    ...Object.fromEntries(asked),
    max_tokens: max_completion_tokens ?? rest.max_tokens,
    stop: typeof stop === 'string' ? [stop] : stop,
  };
  return toJson({ messages: messages.map(toEngineMessage), options });
}

function toEngineMessage(message: ChatMessage, index: number): { role: string; content: string } {
  const parts = typeof message?.content === 'string' ? [{ type: 'text', text: message.content }] : message?.content;
  if (!Array.isArray(parts) || !parts.every((part) => part?.type === 'text' && typeof part.text === 'string')) {
    throw invalid(`messages[${index}].content must be a string or a list of text parts`);
  }
  return {
    role: message.role === 'developer' ? 'system' : message.role,
    content: parts.map(({ text }) => text).join(''),
  };
}

function toUsage({ usage }: Reply): Usage {
  return { ...usage, total_tokens: usage.prompt_tokens + usage.completion_tokens };
}

/** Resolves at the first text, so that a request that cannot start rejects here and not in the loop. */
async function stream(
  queue: Queue,
  request: string,
  heading: Heading,
  includeUsage: boolean | undefined,
  signal: AbortSignal | undefined,
): Promise<AsyncIterable<ChatCompletionChunk>> {
  const left = new AbortController();
  const texts: string[] = [];
  let wake = (): void => {};
  let ended = false;
  const arrive = (text: string): void => {
    texts.push(text);
    wake();
  };
  const end = (): void => {
    ended = true;
    wake();
  };
  const reply = queue.run((engine, call) => engine.chat(request, arrive, call), [signal, left.signal]);
  reply.then(end, end);
  const hasText = async (): Promise<boolean> => {
    if (texts.length === 0 && !ended) {
      await new Promise<void>((resolve) => {
        wake = resolve;
      });
    }
    return texts.length > 0 && !signal?.aborted;
  };

  const base = { ...heading, object: 'chat.completion.chunk' } as const;
  async function* chunks(): AsyncGenerator<ChatCompletionChunk> {
    try {
      yield { ...base, choices: [{ index: 0, delta: { role: 'assistant', content: '' }, finish_reason: null }] };
      while (await hasText()) {
        yield { ...base, choices: [{ index: 0, delta: { content: texts.shift() }, finish_reason: null }] };
      }
      const finished = await reply;
      if (signal?.aborted) throw aborted();
      yield { ...base, choices: [{ index: 0, delta: {}, finish_reason: finished.finish_reason }] };
      if (includeUsage) yield { ...base, choices: [], usage: toUsage(finished) };
    } finally {
      left.abort();
    }
  }
  if (!(await hasText())) await reply;
  return chunks();
}
