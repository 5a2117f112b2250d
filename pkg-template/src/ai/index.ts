// A provider for the Vercel AI SDK, 6 and later.

import type {
  EmbeddingModelV3,
  LanguageModelV3,
  ProviderV3,
  RerankingModelV3,
  SpeechModelV3,
  TranscriptionModelV3,
} from '@ai-sdk/provider';
import { aborted, invalid } from '../error.js';
import { type LoadOptions, load, type Model } from '../index.js';
import { onAbort } from '../signals.js';
import { speak, transcribe } from './audio.js';
import { toRequest } from './request.js';
import { toParts, toResult } from './response.js';

/** A model is named as for `load`, and loads at its first call. One that is loaded already may be given instead. */
export interface LanecastProvider extends ProviderV3 {
  (model: string | Model): LanguageModelV3;
  languageModel(model: string | Model): LanguageModelV3;
  embeddingModel(model: string | Model): EmbeddingModelV3;
  rerankingModel(model: string | Model): RerankingModelV3;
  transcriptionModel(model: string | Model): TranscriptionModelV3;
  speechModel(model: string | Model): SpeechModelV3;
  /** Frees the models that this provider has loaded. A later call loads them again. */
  dispose(): Promise<void>;
}

/** Makes a provider that loads its models with these options, each once. */
export function createLanecast(options?: Omit<LoadOptions, 'signal'>): LanecastProvider {
  const loads = new Map<string, Promise<Model>>();
  let disposal = new AbortController();

  function loaded(name: string): Promise<Model> {
    const known = loads.get(name);
    if (known) return known;
    const loading = load(name, { ...options, signal: disposal.signal });
    loads.set(name, loading);
    loading.catch(() => loads.get(name) === loading && loads.delete(name));
    return loading;
  }

  /** A call that is aborted leaves the load running, since others may wait for it. */
  async function ready(model: string | Model, signal: AbortSignal | undefined): Promise<Model> {
    if (typeof model !== 'string') return model;
    return new Promise((resolve, reject) => {
      const stopListening = onAbort(signal, () => reject(aborted()));
      loaded(model).then(resolve, reject).finally(stopListening);
    });
  }

  /** The SDK tells an abort by the signal's own reason. */
  async function call<T>(model: string | Model, signal: AbortSignal | undefined, work: (model: Model) => Promise<T>) {
    try {
      return await work(await ready(model, signal));
    } catch (thrown) {
      signal?.throwIfAborted();
      throw thrown;
    }
  }

  const identify = (model: string | Model) =>
    ({
      specificationVersion: 'v3',
      provider: 'lanecast',
      modelId: typeof model === 'string' ? model : 'loaded',
    }) as const;

  const languageModel = (model: string | Model): LanguageModelV3 => ({
    ...identify(model),
    supportedUrls: {},
    doGenerate: ({ abortSignal: signal, ...settings }) =>
      call(model, signal, async ({ chat }) => toResult(await chat.completions.create(toRequest(settings), { signal }))),
    doStream: ({ abortSignal: signal, ...settings }) =>
      call(model, signal, async ({ chat }) => {
        const request = { ...toRequest(settings), stream: true, stream_options: { include_usage: true } } as const;
        return { stream: toParts(await chat.completions.create(request, { signal }), signal) };
      }),
  });

  const embeddingModel = (model: string | Model): EmbeddingModelV3 => ({
    ...identify(model),
    maxEmbeddingsPerCall: 2048,
    supportsParallelCalls: false,
    doEmbed: ({ values, abortSignal: signal, providerOptions }) =>
      call(model, signal, async ({ embeddings }) => {
        const { data, usage } = await embeddings.create({ ...providerOptions?.lanecast, input: values }, { signal });
        return { embeddings: data.map((it) => it.embedding), usage: { tokens: usage.total_tokens }, warnings: [] };
      }),
  });

  const rerankingModel = (model: string | Model): RerankingModelV3 => ({
    ...identify(model),
    doRerank: ({ query, documents: given, topN, abortSignal: signal, providerOptions }) =>
      call(model, signal, async ({ rerank }) => {
        const documents = given.type === 'text' ? given.values : given.values.map((value) => JSON.stringify(value));
        const { results } = await rerank({ ...providerOptions?.lanecast, query, documents, top_n: topN }, { signal });
        return { ranking: results.map(({ index, relevance_score }) => ({ index, relevanceScore: relevance_score })) };
      }),
  });

  const respond = (model: string | Model) => ({ timestamp: new Date(), modelId: identify(model).modelId });

  const transcriptionModel = (model: string | Model): TranscriptionModelV3 => ({
    ...identify(model),
    doGenerate: (settings) =>
      call(model, settings.abortSignal, async (it) => ({
        ...(await transcribe(it, settings)),
        response: respond(model),
      })),
  });

  const speechModel = (model: string | Model): SpeechModelV3 => ({
    ...identify(model),
    doGenerate: (settings) =>
      call(model, settings.abortSignal, async (it) => ({ ...(await speak(it, settings)), response: respond(model) })),
  });

  return Object.assign((model: string | Model) => languageModel(model), {
    specificationVersion: 'v3' as const,
    languageModel,
    embeddingModel,
    rerankingModel,
    transcriptionModel,
    speechModel,
    imageModel(): never {
      throw invalid('lanecast makes no images');
    },
    async dispose(): Promise<void> {
      const all = [...loads.values()];
      loads.clear();
      disposal.abort();
      disposal = new AbortController();
      await Promise.allSettled(all.map(async (loading) => (await loading).dispose()));
    },
  });
}

/** A provider with the default options. */
export const lanecast: LanecastProvider = createLanecast();
