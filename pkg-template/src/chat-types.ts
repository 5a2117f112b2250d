// OpenAI's shapes for chat completions, as far as lanecast supports them.

export interface ChatMessage {
  role: 'system' | 'developer' | 'user' | 'assistant';
  content: string | { type: 'text'; text: string }[];
}

/** Sampling settings that are left out come from the model's generation config. */
export interface ChatRequest {
  messages: readonly ChatMessage[];
  stream?: boolean | null;
  /** With `include_usage`, a last chunk has the usage and no choices. */
  stream_options?: { include_usage?: boolean } | null;
  max_tokens?: number | null;
  max_completion_tokens?: number | null;
  /** 0 is greedy. */
  temperature?: number | null;
  top_k?: number | null;
  top_p?: number | null;
  min_p?: number | null;
  seed?: number | null;
  stop?: string | readonly string[] | null;
  /** Go on past the model's end tokens. */
  ignore_eos?: boolean | null;
  /** Ignored: the model is the one that was loaded. */
  model?: string;
}

export interface RequestOptions {
  signal?: AbortSignal;
}

export type FinishReason = 'stop' | 'length';

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
}

export interface ChatCompletion {
  id: string;
  object: 'chat.completion';
  created: number;
  model: string;
  choices: [{ index: 0; message: { role: 'assistant'; content: string }; logprobs: null; finish_reason: FinishReason }];
  usage: Usage;
}

export interface ChatCompletionChunk {
  id: string;
  object: 'chat.completion.chunk';
  created: number;
  model: string;
  choices: { index: 0; delta: { role?: 'assistant'; content?: string }; finish_reason: FinishReason | null }[];
  usage?: Usage;
}

export interface ChatCompletions {
  /** Leaving the stream early stops the generation. */
  create(
    request: ChatRequest & { stream: true },
    options?: RequestOptions,
  ): Promise<AsyncIterable<ChatCompletionChunk>>;
  create(request: ChatRequest & { stream?: false | null }, options?: RequestOptions): Promise<ChatCompletion>;
  create(request: ChatRequest, options?: RequestOptions): Promise<ChatCompletion | AsyncIterable<ChatCompletionChunk>>;
}
