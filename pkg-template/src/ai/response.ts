// From a chat's reply to the AI SDK's result or stream.

import type {
  LanguageModelV3Content,
  LanguageModelV3FinishReason,
  LanguageModelV3GenerateResult,
  LanguageModelV3StreamPart,
  LanguageModelV3ToolCall,
  LanguageModelV3Usage,
} from '@ai-sdk/provider';
import type { ChatCompletion, ChatCompletionChunk, ToolCall } from '../openai-types.js';

type Reason = ChatCompletion['choices'][0]['finish_reason'];
type CallDelta = NonNullable<ChatCompletionChunk['choices'][number]['delta']['tool_calls']>[number];

export function toResult({ id, choices: [choice], usage }: ChatCompletion): LanguageModelV3GenerateResult {
  const { content: text, reasoning_content: reasoning, tool_calls = [] } = choice.message;
  const content: LanguageModelV3Content[] = [];
  if (reasoning) content.push({ type: 'reasoning', text: reasoning });
  if (text) content.push({ type: 'text', text });
  content.push(...tool_calls.map(toCall));
  return {
    content,
    finishReason: toReason(choice.finish_reason),
    usage: toUsage(usage),
    response: { id },
    warnings: [],
  };
}

/** Cancelling the stream stops the generation. */
export function toParts(
  chunks: AsyncIterable<ChatCompletionChunk>,
  signal: AbortSignal | undefined,
): ReadableStream<LanguageModelV3StreamPart> {
  const parts = partsOf(chunks);
  return new ReadableStream({
    async pull(stream) {
      const { done, value } = await parts.next().catch((thrown: unknown) => {
        signal?.throwIfAborted();
        throw thrown;
      });
      if (done) stream.close();
      else stream.enqueue(value);
    },
    async cancel() {
      await parts.return();
    },
  });
}

async function* partsOf(chunks: AsyncIterable<ChatCompletionChunk>): AsyncGenerator<LanguageModelV3StreamPart, void> {
  let open: { kind: 'text' | 'reasoning'; id: string } | undefined;
  let call: ToolCall | undefined;
  let [blocks, reason]: [number, Reason] = [0, 'stop'];
  function* close(): Generator<LanguageModelV3StreamPart> {
    if (open) yield { type: `${open.kind}-end`, id: open.id };
    if (call) yield { type: 'tool-input-end', id: call.id };
    if (call && isJson(call.function.arguments)) yield toCall(call);
    [open, call] = [undefined, undefined];
  }
  function* write(kind: 'text' | 'reasoning', delta: string | undefined): Generator<LanguageModelV3StreamPart> {
    if (!delta) return;
    if (open?.kind !== kind) {
      yield* close();
      open = { kind, id: String(blocks++) };
      yield { type: `${kind}-start`, id: open.id };
    }
    yield { type: `${kind}-delta`, id: open.id, delta };
  }
  function* writeCall(piece: CallDelta): Generator<LanguageModelV3StreamPart> {
    const { name, arguments: delta } = piece.function;
    if (piece.id && name) {
      yield* close();
      call = { id: piece.id, type: 'function', function: { name, arguments: '' } };
      yield { type: 'tool-input-start', id: call.id, toolName: name };
    }
    if (!call || !delta) return;
    call.function.arguments += delta;
    yield { type: 'tool-input-delta', id: call.id, delta };
  }

  let started = false;
  for await (const { choices, usage } of chunks) {
    // Inside the loop, so that a stream that is cancelled at once still leaves it.
    if (!started) yield { type: 'stream-start', warnings: [] };
    started = true;
    for (const { delta, finish_reason } of choices) {
      yield* write('reasoning', delta.reasoning_content);
      yield* write('text', delta.content);
      for (const piece of delta.tool_calls ?? []) yield* writeCall(piece);
      if (finish_reason) yield* close();
      reason = finish_reason ?? reason;
    }
    if (usage) yield { type: 'finish', finishReason: toReason(reason), usage: toUsage(usage) };
  }
}

/** The arguments of a call that broke off are not. */
function isJson(text: string): boolean {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

function toCall({ id, function: { name, arguments: input } }: ToolCall): LanguageModelV3ToolCall {
  return { type: 'tool-call', toolCallId: id, toolName: name, input };
}

function toReason(raw: Reason): LanguageModelV3FinishReason {
  return { unified: raw === 'tool_calls' ? 'tool-calls' : raw, raw };
}

function toUsage(usage: ChatCompletion['usage']): LanguageModelV3Usage {
  const [total, cacheRead] = [usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens];
  const reasoning = usage.completion_tokens_details?.reasoning_tokens ?? 0;
  return {
    inputTokens: { total, cacheRead, noCache: total - cacheRead, cacheWrite: undefined },
    outputTokens: { total: usage.completion_tokens, text: usage.completion_tokens - reasoning, reasoning },
  };
}
