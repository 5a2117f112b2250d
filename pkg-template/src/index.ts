import { speak, transcribe } from './audio.js';
import type { Audio, Phonemize, SpeechRequest, TranscriptionRequest } from './audio-types.js';
import type { Benchmark, Workload } from './bench-types.js';
import type { Classification, ClassifyRequest, Ranking, RerankRequest } from './classify-types.js';
import type { Adapter, Engine } from './engine.js';
import { toError } from './error.js';
import type { Inspection } from './inspection.js';
import { toJson } from './json.js';
import { create, type Endpoint, send } from './openai.js';
import type {
  ChatCompletions,
  ChatRequest,
  Completions,
  Embeddings,
  Prefilled,
  PrefillOptions,
  PrefillRequest,
  RequestOptions,
} from './openai-types.js';
import { Queue } from './queue.js';
import { type Chunk, type SplitOptions, split } from './split.js';
import { reporting, start, toSource } from './start.js';

export type {
  AudioSource,
  Phonemize,
  SpeechRequest,
  Transcription,
  TranscriptionEvent,
  TranscriptionRequest,
  VerboseTranscription,
} from './audio-types.js';
export type { Benchmark, Workload } from './bench-types.js';
export { type CachedModel, cache } from './cache.js';
export type { Classification, ClassifyRequest, Ranking, RerankRequest } from './classify-types.js';
export { type ErrorCode, LanecastError } from './error.js';
export type { Inspection } from './inspection.js';
export type {
  ChatCompletion,
  ChatCompletionChunk,
  ChatMessage,
  ChatRequest,
  Completion,
  CompletionChunk,
  CompletionRequest,
  EmbeddingList,
  EmbeddingRequest,
  ImageSource,
  Prefilled,
  PrefillOptions,
  PrefillRequest,
  Tool,
  ToolCall,
} from './openai-types.js';
export { type Probe, probe } from './probe.js';
export type { Chunk, SplitOptions } from './split.js';

/** A Hub repository (`owner/name[@revision][:path or quantization]`), a URL, or the model's files. In Node, also a path. */
export type ModelSource = string | URL | Blob | ArrayLike<File>;

export interface LoadProgress {
  /** It equals `total` only at the end. */
  loaded: number;
  /** It grows when another file is found, such as a tokenizer or a shard. */
  total: number;
  /** The part of `loaded` that came over the network, and not from the cache. */
  downloaded: number;
}

export interface LoadOptions {
  /** What the model is wanted for. One that does something else is refused from its header. Default: whatever it does. */
  task?: 'generate' | 'embed' | 'classify' | 'transcribe' | 'speak';
  /** `auto`, the default, takes WebGPU, or the CPU with a warning if the GPU is missing or emulated. */
  backend?: 'auto' | 'webgpu' | 'cpu';
  /** Keep to WebGPU's default limits, with no optional feature. */
  baseline?: boolean;
  /** Quantize float weights while they load. Default `none`. */
  quantize?: 'none' | 'q8_0' | 'q4_0';
  /** Default `f16`. */
  kvCache?: 'f32' | 'f16' | 'bf16' | 'q8_0' | 'q4_0';
  /** The most tokens in a prompt and its reply. Default: the model's own. */
  context?: number;
  /** The most bytes of GPU memory. The context is lowered to fit, and a model that cannot fit is refused. */
  memoryLimit?: number;
  /** How many calls decode together, up to 8. Default 4, or 1 with `memoryLimit`. */
  parallel?: number;
  /** What proposes tokens for speculative decoding. `auto`, the default, takes them from the prompt or from the model's own head. A model must have the same vocabulary. */
  draft?: 'auto' | 'off' | (ModelSource & {});
  /** A LoRA adapter: PEFT's files or llama.cpp's GGUF, from wherever a model can be. */
  lora?: ModelSource;
  /** How an embedder makes one vector of its tokens'. Default: as its files, or those of an export's source model, say. */
  pooling?: 'mean' | 'cls' | 'max' | 'last';
  /** The encoders of images and sound, or the rest of a model that speaks. Default: the model's own, or the `mmproj` beside it. `false` loads none. */
  mmproj?: ModelSource | false;
  /** Whether VisionPsy stretches each image to its largest size. Its Flash model needs `false`. Default: as the file says. */
  imageUpscale?: boolean;
  /** Makes a Piper voice's phonemes, such as that of the package `phonemizer`. Default: in Node, the program `espeak-ng`. */
  phonemize?: Phonemize;
  /** Optimizer passes to turn off, or `all`. */
  disablePass?: readonly string[];
  /** Optimizer passes that fire even where the cost model expects a loss, or `all`. */
  forcePass?: readonly string[];
  /** Another Hugging Face Hub, such as a mirror. */
  hfEndpoint?: string;
  /** Sent to the Hub only. */
  hfToken?: string;
  /** `false` runs the engine in the calling context, as happens anyway in a service worker. */
  worker?: boolean;
  /** The most threads of the `cpu` backend. Default: one for each core, up to 16. A page needs cross-origin isolation for more than one. */
  threads?: number;
  /** Called as the model's bytes arrive. */
  onProgress?: (progress: LoadProgress) => void;
  /** Aborts the load. What has been downloaded stays in the cache. */
  signal?: AbortSignal;
}

/** A loaded model. It holds its memory until `dispose`. */
export interface Model {
  /** Answers messages, through the model's chat template. */
  readonly chat: { readonly completions: ChatCompletions };
  /** Continues raw text. */
  readonly completions: Completions;
  /** For a model that embeds. Such a model has no other use. */
  readonly embeddings: Embeddings;
  /** For Whisper, and for a model that speaks. */
  readonly audio: Audio;
  /** What the model runs on. */
  readonly device: Readonly<Adapter>;
  /** The most tokens that a prompt and its reply can have together. */
  readonly context: number;
  /** Whether messages may have `image_url` parts. */
  readonly takesImages: boolean;
  /** Whether they may have `input_audio` parts. */
  readonly takesAudio: boolean;
  /** For a reranker: how well each document answers a query. */
  rerank(request: RerankRequest, options?: RequestOptions): Promise<Ranking>;
  /** For a classifier: the scores of its labels. */
  classify(request: ClassifyRequest, options?: RequestOptions): Promise<Classification>;
  /** The ids of a text. No special tokens are added, but those that it spells are recognized. */
  tokenize(text: string, options?: RequestOptions): Promise<number[]>;
  detokenize(ids: ArrayLike<number>, options?: RequestOptions): Promise<string>;
  /** How many tokens a text has, or the prompt of a chat request, even past the context. */
  countTokens(input: string | ChatRequest, options?: RequestOptions): Promise<number>;
  /** Cuts a document into chunks of so many tokens, between its sentences where it can. */
  split(document: string, options?: SplitOptions): Promise<Chunk[]>;
  /** Computes the start of later chats now. With `store`, a later visit reads it and need not compute it. */
  prefill(request: PrefillRequest, options?: PrefillOptions): Promise<Prefilled>;
  /** Changes the adapter, or with `null` takes it off. The model's own weights stay where they are. */
  setLora(lora: ModelSource | null, options?: RequestOptions): Promise<void>;
  /** Measures prefill and decode on this device. The next chat starts from an empty cache. */
  bench(workload?: Workload, options?: RequestOptions): Promise<Benchmark>;
  /** The memory that it holds now, and what the optimizer made of it. */
  inspect(): Promise<Inspection>;
  /** Stops what is running, and frees the GPU's memory. */
  dispose(): Promise<void>;
}

/** Streams a model to the GPU. Its weights are cached, so a second load downloads none. */
export async function load(model: ModelSource, options?: LoadOptions): Promise<Model> {
  const { onProgress, signal, mmproj, draft, lora, phonemize, ...others } = options ?? {};
  const namesDraft = draft != null && draft !== 'auto' && draft !== 'off';

  let engine: Engine | undefined;
  try {
    const sources = {
      model: toSource(model),
      mmproj: mmproj ? toSource(mmproj) : (mmproj ?? undefined),
      draft: namesDraft ? toSource(draft) : undefined,
      lora: lora ? toSource(lora) : undefined,
    };
    let request: string;
    [engine, request] = await start(sources, namesDraft ? others : { ...others, draft: draft ?? undefined });
    const { adapter, context, takesImages, takesAudio } = await engine.load(
      sources,
      request,
      reporting(onProgress),
      signal ?? new AbortController().signal,
    );
    const queue = new Queue(engine);
    const at = (endpoint: Endpoint): unknown => ({
      create: (body?: object, call?: RequestOptions) => create(queue, endpoint, body, call),
    });
    const hearing = (endpoint: 'transcriptions' | 'translations'): unknown => ({
      create: (body?: TranscriptionRequest, call?: RequestOptions) => transcribe(queue, endpoint, body, call),
    });
    const countTokens: Model['countTokens'] = (input, call) =>
      create(
        queue,
        'count',
        typeof input === 'string' ? { text: input } : { ...input, stream: undefined },
        call,
      ) as Promise<number>;
    return {
      chat: { completions: at('chat') as ChatCompletions },
      completions: at('completions') as Completions,
      embeddings: at('embeddings') as Embeddings,
      audio: {
        transcriptions: hearing('transcriptions'),
        translations: hearing('translations'),
        speech: { create: (body?: SpeechRequest, call?: RequestOptions) => speak(queue, phonemize, body, call) },
      } as Audio,
      device: adapter,
      context,
      takesImages,
      takesAudio,
      rerank: (body, call) => send(queue, 'rerank', body ?? {}, call) as Promise<Ranking>,
      classify: (body, call) => send(queue, 'classify', body ?? {}, call) as Promise<Classification>,
      tokenize: (text, call) => send(queue, 'tokenize', { text }, call) as Promise<number[]>,
      detokenize: (ids, call) =>
        send(
          queue,
          'detokenize',
          { ids: ArrayBuffer.isView(ids) ? Array.from(ids, Number) : ids },
          call,
        ) as Promise<string>,
      countTokens,
      split: (document, { maxTokens = Math.min(256, Math.ceil(context / 2)), signal, ...limits } = {}) =>
        split(document, { maxTokens, ...limits }, (text) => countTokens(text, { signal })),
      prefill: (body, call) =>
        create(
          queue,
          'prefill',
          call?.store === undefined ? body : { ...body, store: call.store },
          call,
        ) as Promise<Prefilled>,
      setLora: async (lora, call) => {
        const source = lora === null ? undefined : toSource(lora);
        return queue.runAlone((engine, signal) => engine.setLora(source, signal), [call?.signal]);
      },
      bench: async (workload, call) => {
        const json = toJson(workload ?? {});
        return queue.runAlone((engine, signal) => engine.bench(json, signal), [call?.signal]);
      },
      inspect: () => queue.run((engine) => engine.inspect(), []),
      dispose: () => queue.dispose(),
    };
  } catch (thrown) {
    await engine?.dispose();
    throw toError(thrown);
  }
}
