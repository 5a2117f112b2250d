// From the AI SDK's call to a chat request.

import type {
  LanguageModelV3CallOptions,
  LanguageModelV3FilePart,
  LanguageModelV3Message,
  LanguageModelV3TextPart,
  LanguageModelV3ToolResultOutput,
} from '@ai-sdk/provider';
import { invalid } from '../error.js';
import type { ChatMessage, ChatRequest, Tool, ToolCall } from '../openai-types.js';

/** Version 7 adds `reasoning`. */
type Call = LanguageModelV3CallOptions & { reasoning?: ChatRequest['reasoning_effort'] | 'provider-default' };

export function toRequest(call: Call): ChatRequest & { stream?: false } {
  const { responseFormat: format, toolChoice: choice } = call;
  const request: ChatRequest & { stream?: false } = {
    messages: call.prompt.flatMap(toMessages),
    max_tokens: call.maxOutputTokens,
    temperature: call.temperature,
    top_p: call.topP,
    top_k: call.topK,
    presence_penalty: call.presencePenalty,
    frequency_penalty: call.frequencyPenalty,
    stop: call.stopSequences,
    seed: call.seed,
    reasoning_effort: call.reasoning === 'provider-default' ? undefined : call.reasoning,
  };
  if (format?.type === 'json') {
    const schema = format.schema && { ...format.schema };
    const { description } = format;
    request.response_format = schema
      ? { type: 'json_schema', json_schema: { schema, description } }
      : { type: 'json_object' };
  }
  if (call.tools?.length) {
    request.tools = call.tools.map(toTool);
    request.tool_choice =
      choice?.type === 'tool' ? { type: 'function', function: { name: choice.toolName } } : choice?.type;
  }
  return { ...request, ...call.providerOptions?.lanecast };
}

function toTool(tool: NonNullable<LanguageModelV3CallOptions['tools']>[number]): Tool {
  if (tool.type !== 'function') throw invalid(`${tool.name} is another provider's tool`);
  const { name, description, inputSchema, strict } = tool;
  return { type: 'function', function: { name, description, parameters: { ...inputSchema }, strict } };
}

function toMessages(message: LanguageModelV3Message): ChatMessage[] {
  switch (message.role) {
    case 'system':
      return [{ role: 'system', content: message.content }];
    case 'user':
      return [{ role: 'user', content: message.content.map(toUserPart) }];
    case 'tool':
      return message.content
        .filter((part) => part.type === 'tool-result')
        .map(({ toolCallId, toolName, output }) => ({
          role: 'tool',
          tool_call_id: toolCallId,
          name: toolName,
          content: outputText(output),
        }));
    case 'assistant': {
      let content = '';
      let reasoning = '';
      const calls: ToolCall[] = [];
      for (const part of message.content) {
        if (part.type === 'reasoning') reasoning += part.text;
        else if (part.type !== 'tool-call') content += textOf(part);
        else {
          const called = { name: part.toolName, arguments: JSON.stringify(part.input ?? {}) };
          calls.push({ id: part.toolCallId, type: 'function', function: called });
        }
      }
      const tool_calls = calls.length > 0 ? calls : undefined;
      return [{ role: 'assistant', content, reasoning_content: reasoning || undefined, tool_calls }];
    }
  }
}

function toUserPart(part: LanguageModelV3TextPart | LanguageModelV3FilePart) {
  if (part.type === 'file' && part.mediaType.startsWith('audio/'))
    return { type: 'input_audio', input_audio: { data: part.data } } as const;
  if (part.type !== 'file' || !part.mediaType.startsWith('image/'))
    return { type: 'text', text: textOf(part) } as const;
  const { data } = part;
  const file = data instanceof Uint8Array ? new Blob([data.slice()]) : data;
  return { type: 'image_url', image_url: { url: typeof file === 'string' ? `data:;base64,${file}` : file } } as const;
}

function textOf(part: { type: string; text?: string }): string {
  if (part.type !== 'text')
    throw invalid(
      `a message has a part of type ${part.type}, and the model reads only text and a user's images and audio`,
    );
  return part.text ?? '';
}

function outputText(output: LanguageModelV3ToolResultOutput): string {
  if (output.type === 'execution-denied') return output.reason ?? 'The call was denied.';
  if (output.type === 'content') return output.value.map(textOf).join('');
  return output.type === 'text' || output.type === 'error-text' ? output.value : JSON.stringify(output.value);
}
