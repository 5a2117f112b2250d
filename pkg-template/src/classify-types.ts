// The shapes of reranking, which Cohere, Jina and vLLM share, and of classifying.

import type { Client } from './openai-types.js';

interface ScoringRequest extends Client {
  /** Cut a long input as sentence-transformers does. Otherwise one that is longer than the context is an error. */
  truncate?: boolean | null;
  /** Ignored: the model is the one that was loaded. */
  model?: string;
}

interface Scored {
  model: string;
  usage: { prompt_tokens: number; total_tokens: number };
}

export interface RerankRequest extends ScoringRequest {
  query: string;
  documents: readonly (string | { text: string })[];
  /** Return only so many of the best. */
  top_n?: number | null;
  /** Give each result its `document`. */
  return_documents?: boolean | null;
  /** What makes a document relevant, for a decoder such as Qwen3-Reranker. */
  instruction?: string | null;
}

export interface Ranking extends Scored {
  /** Best first. `index` is the document's place in the request, and the score is from 0 to 1. */
  results: { index: number; relevance_score: number; document?: { text: string } }[];
}

/** A pair is for a model that compares two texts, such as a premise and a hypothesis. */
type ClassifierInput = string | { text: string; text_pair?: string | null };

export interface ClassifyRequest extends ScoringRequest {
  input: ClassifierInput | readonly ClassifierInput[];
}

export interface Classification extends Scored {
  /** For each input all labels, best first. */
  data: { label: string; score: number }[][];
}
