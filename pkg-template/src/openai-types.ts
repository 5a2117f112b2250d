// OpenAI's shapes, as far as lanecast supports them. In a request, null means "left out".

import type { AudioSource } from './audio-types.js';

export interface RequestOptions {
  signal?: AbortSignal;
  /** How many of the prompt's tokens, or of the inputs to embed or score, are done. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
}

export interface PrefillOptions extends RequestOptions {
  /** Also keep it for later visits, beside the weights. */
  store?: boolean;
}

export type PrefillRequest = Pick<ChatRequest, 'messages' | 'tools' | 'chat_template_kwargs' | 'reasoning_effort'> &
  Client;

export interface Prefilled {
  prompt_tokens: number;
  cached_tokens: number;
  /** False unless `store` was given and the storage took it. */
  stored: boolean;
}

/** Nothing is reused between requests that differ in any of these. */
export interface Client {
  user?: string | null;
  safety_identifier?: string | null;
  prompt_cache_key?: string | null;
  cache_salt?: string | null;
}

/** Temperature, top-k, top-p and min-p, if left out, come from the model's generation config. */
interface GenerationRequest extends Client {
  stream?: boolean | null;
  /** With `include_usage`, a last chunk has the usage and no choices. */
  stream_options?: { include_usage?: boolean } | null;
  max_tokens?: number | null;
  /** How many choices for each prompt. */
  n?: number | null;
  /** 0 is greedy. */
  temperature?: number | null;
  /** 0 and -1 keep all tokens. */
  top_k?: number | null;
  top_p?: number | null;
  min_p?: number | null;
  seed?: number | null;
  stop?: string | readonly string[] | null;
  presence_penalty?: number | null;
  frequency_penalty?: number | null;
  repetition_penalty?: number | null;
  /** What to add to the logits of token ids. */
  logit_bias?: Readonly<Record<string, number>> | null;
  /** Go on past the model's end tokens. */
  ignore_eos?: boolean | null;
  /** Ignored: the model is the one that was loaded. */
  model?: string;
}

interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  prompt_tokens_details: { cached_tokens: number };
  /** Only if the reply has reasoning. */
  completion_tokens_details?: { reasoning_tokens: number };
}

interface Envelope<Kind, Choices> {
  id: string;
  object: Kind;
  created: number;
  /** With `usage`, if tokens were drafted for speculative decoding: how many, and how many of those were right. */
  draft?: { proposed: number; accepted: number };
  model: string;
  choices: Choices;
}

type NonEmpty<T> = [T, ...T[]];

interface Generating<Request, Whole, Chunk> {
  /** Leaving the stream early stops the generation. */
  create(request: Request & { stream: true }, options?: RequestOptions): Promise<AsyncIterable<Chunk>>;
  create(request: Request & { stream?: false | null }, options?: RequestOptions): Promise<Whole>;
  create(request: Request, options?: RequestOptions): Promise<Whole | AsyncIterable<Chunk>>;
}

type JsonSchema = Readonly<Record<string, unknown>>;
type Content = string | readonly { type: 'text'; text: string }[];

export interface Tool {
  type: 'function';
  /** With `strict`, a call meets its schema even where it was not required. */
  function: { name: string; description?: string; parameters?: JsonSchema; strict?: boolean | null };
}

export interface ToolCall {
  id: string;
  type: 'function';
  /** `arguments` is the JSON of an object. */
  function: { name: string; arguments: string };
}

/** An image that the browser decodes, by a data URL, an address or as a file; or what a canvas can draw, as it looks now. */
export type ImageSource = string | URL | Blob | CanvasImageSource;

type UserPart =
  | { type: 'text'; text: string }
  | { type: 'image_url'; image_url: { url: ImageSource; detail?: string } }
  /** A string is the file in base64. Its format is told by content. */
  | { type: 'input_audio'; input_audio: { data: AudioSource; format?: string } };

export type ChatMessage =
  | { role: 'system' | 'developer'; content: Content; name?: string }
  | { role: 'user'; content: string | readonly UserPart[]; name?: string }
  | {
      role: 'assistant';
      content?: Content | null;
      name?: string;
      reasoning_content?: string | null;
      tool_calls?: readonly ToolCall[] | null;
    }
  | { role: 'tool'; content: Content; tool_call_id: string; name?: string };

export interface ChatRequest extends GenerationRequest {
  messages: readonly ChatMessage[];
  max_completion_tokens?: number | null;
  logprobs?: boolean | null;
  top_logprobs?: number | null;
  response_format?:
    | { type: 'text' | 'json_object' }
    | {
        type: 'json_schema';
        json_schema: { schema: JsonSchema; name?: string; description?: string; strict?: boolean | null };
      }
    | null;
  /** `false` keeps the schema of `response_format` out of the prompt. */
  show_schema?: boolean | null;
  tools?: readonly Tool[] | null;
  tool_choice?: 'none' | 'auto' | 'required' | { type: 'function'; function: { name: string } } | null;
  parallel_tool_calls?: boolean | null;
  /** For the model's template. `none` turns thinking off, and the others turn it on. */
  reasoning_effort?: 'none' | 'minimal' | 'low' | 'medium' | 'high' | 'xhigh' | 'max' | null;
  verbosity?: 'low' | 'medium' | 'high' | null;
  /** Go on with the last message, and start no new one. */
  continue_final_message?: boolean | null;
  add_generation_prompt?: boolean | null;
  /** Variables for the model's template, such as `enable_thinking`. */
  chat_template_kwargs?: Readonly<Record<string, unknown>> | null;
}

interface Logprob {
  token: string;
  logprob: number;
  bytes: number[];
}

interface ChatChoice {
  index: number;
  logprobs: { content: (Logprob & { top_logprobs: Logprob[] })[]; refusal: null } | null;
}

type FinishReason = 'stop' | 'length' | 'tool_calls';

interface Reply {
  role: 'assistant';
  /** Null if the reply is nothing but calls. */
  content: string | null;
  reasoning_content?: string;
  tool_calls?: ToolCall[];
}

interface Delta {
  role?: 'assistant';
  content?: string;
  reasoning_content?: string;
  /** A call's first delta has its id and name. The `arguments` of all its deltas join to its JSON. */
  tool_calls?: { index: number; id?: string; type?: 'function'; function: { name?: string; arguments: string } }[];
}

export interface ChatCompletion
  extends Envelope<'chat.completion', NonEmpty<ChatChoice & { message: Reply; finish_reason: FinishReason }>> {
  usage: Usage;
}

export interface ChatCompletionChunk
  extends Envelope<'chat.completion.chunk', (ChatChoice & { delta: Delta; finish_reason: FinishReason | null })[]> {
  usage?: Usage;
}

export type ChatCompletions = Generating<ChatRequest, ChatCompletion, ChatCompletionChunk>;

/** A text or token ids, or several. */
type Input = string | readonly number[] | readonly string[] | readonly (readonly number[])[];

export interface CompletionRequest extends GenerationRequest {
  prompt: Input;
  /** How many of the likeliest tokens to list at each step. */
  logprobs?: number | null;
}

interface TextChoice<Reason> {
  index: number;
  text: string;
  logprobs: {
    tokens: string[];
    token_logprobs: number[];
    top_logprobs: Record<string, number>[];
    text_offset: number[];
  } | null;
  finish_reason: Reason;
}

export interface Completion extends Envelope<'text_completion', NonEmpty<TextChoice<'stop' | 'length'>>> {
  usage: Usage;
}

export interface CompletionChunk extends Envelope<'text_completion', TextChoice<'stop' | 'length' | null>[]> {
  usage?: Usage;
}

export type Completions = Generating<CompletionRequest, Completion, CompletionChunk>;

export interface EmbeddingRequest extends Client {
  /** Token ids must have the special tokens that the model's tokenizer adds. */
  input: Input;
  /** Which of the model's prompts goes before each text. `query` and `document` suit any model. */
  prompt_name?: 'query' | 'document' | (string & {}) | null;
  /** Cut a long input as sentence-transformers does. Otherwise one that is longer than the context is an error. */
  truncate?: boolean | null;
  /** Keep only this many of each vector's first numbers. */
  dimensions?: number | null;
  /** `base64` holds little-endian f32. */
  encoding_format?: 'float' | 'base64' | null;
  /** Ignored: the model is the one that was loaded. */
  model?: string;
}

export interface EmbeddingList<Vector = number[]> {
  object: 'list';
  model: string;
  data: NonEmpty<{ object: 'embedding'; index: number; embedding: Vector }>;
  usage: { prompt_tokens: number; total_tokens: number };
}

export interface Embeddings {
  create(
    request: EmbeddingRequest & { encoding_format: 'base64' },
    options?: RequestOptions,
  ): Promise<EmbeddingList<string>>;
  create(
    request: EmbeddingRequest & { encoding_format?: 'float' | null },
    options?: RequestOptions,
  ): Promise<EmbeddingList>;
  create(request: EmbeddingRequest, options?: RequestOptions): Promise<EmbeddingList<number[] | string>>;
}
