// Cuts a document into chunks of so many tokens, at the coarsest breaks that allow it.

import { invalid } from './error.js';
import { withoutFalseBreaks } from './sentences.js';

export interface SplitOptions {
  /** The most tokens in a chunk, as `tokenize` counts them. Default 256, or half the model's context if that is less. */
  maxTokens?: number;
  /** A chunk starts with the last sentences of the one before it, as far as they fit in so many tokens. Default 0. */
  overlap?: number;
  /** The most sentences in a chunk. Default: as many as fit. */
  maxSentences?: number;
  signal?: AbortSignal;
}

export interface Chunk {
  /** `document.slice(start, end)`. It has no white space at its ends. */
  text: string;
  start: number;
  end: number;
  tokens: number;
}

type Span = [start: number, end: number];

const MAX_CHARACTERS = 1 << 24;

/** A text with more characters than this for each token that it may have is too long, without a count. */
const LONGEST_TOKEN = 128;

/** In some engines each segment costs as much as the whole string that it is from. */
const WINDOW = 2048;

/** Without their white space. */
function spans(text: string, [start, end]: Span, segmenter: Intl.Segmenter): Span[] {
  const found: Span[] = [];
  for (let at = start, size = WINDOW; at < end; ) {
    const from = at;
    const reach = Math.min(from + size, end);
    for (const { segment } of segmenter.segment(text.slice(from, reach))) {
      // The last may go on past the window.
      if (at + segment.length === reach && reach < end) break;
      const last = at + segment.trimEnd().length;
      if (last > at) found.push([last - segment.trim().length, last]);
      at += segment.length;
      if (size > WINDOW) break;
    }
    size = at > from ? WINDOW : 2 * size;
  }
  return found;
}

/** The largest number up to `most` that `fits`, or zero. It tries none much larger than that. */
async function largest(most: number, fits: (count: number) => Promise<boolean>): Promise<number> {
  let low = 0;
  let high = most + 1;
  while (high - low > 1) {
    const tried = Math.min(2 * low + 1, (low + high) >> 1);
    if (await fits(tried)) low = tried;
    else high = tried;
  }
  return low;
}

export async function split(
  text: string,
  { maxTokens, overlap = 0, maxSentences = MAX_CHARACTERS }: SplitOptions & { maxTokens: number },
  count: (text: string) => Promise<number>,
): Promise<Chunk[]> {
  if (typeof text !== 'string') throw invalid('the document must be a string');
  if (text.length > MAX_CHARACTERS) throw invalid(`a document may have ${MAX_CHARACTERS} characters`);
  if (!Number.isInteger(maxTokens) || maxTokens < 1) throw invalid('maxTokens must be a whole number, at least 1');
  if (!Number.isInteger(overlap) || overlap < 0 || overlap >= maxTokens)
    throw invalid('overlap must be a whole number below maxTokens');
  if (!Number.isInteger(maxSentences) || maxSentences < 1)
    throw invalid('maxSentences must be a whole number, at least 1');
  // Sentences, then their lines, words and characters.
  const levels = [
    [withoutFalseBreaks(text), 'sentence'],
    [text, 'sentence'],
    [text, 'word'],
    [text, 'grapheme'],
  ] as const;
  const finders = levels.map(([source, granularity]) => {
    const segmenter = new Intl.Segmenter(undefined, { granularity });
    return (span: Span) => spans(source, span, segmenter);
  });
  const chunks: Chunk[] = [];

  async function pack(span: Span, level: number): Promise<void> {
    const pieces = finders[level]?.(span);
    if (!pieces) throw invalid(`the character at ${span[0]} has more than ${maxTokens} tokens`);
    const join = (first: number, end: number): Span => [(pieces[first] as Span)[0], (pieces[end - 1] as Span)[1]];
    const tokens = async (first: number, end: number): Promise<number> => {
      if (level === 0 && end - first > maxSentences) return Infinity;
      const joined = text.slice(...join(first, end));
      return joined.length > LONGEST_TOKEN * maxTokens ? Infinity : count(joined);
    };
    // The pieces from `previous` to `next` are the last chunk.
    for (let previous = 0, next = 0; next < pieces.length; ) {
      const mayRepeat = async (back: number) =>
        (await tokens(next - back, next)) <= overlap && (await tokens(next - back, next + 1)) <= maxTokens;
      const first = next - (await largest(overlap > 0 ? next - previous - 1 : 0, mayRepeat));
      const taken = await largest(
        pieces.length - next,
        async (more) => (await tokens(first, next + more)) <= maxTokens,
      );
      if (taken === 0) {
        await pack(pieces[next] as Span, level + 1);
        previous = ++next;
        continue;
      }
      previous = first;
      next += taken;
      const [start, end] = join(first, next);
      chunks.push({ text: text.slice(start, end), start, end, tokens: await tokens(first, next) });
    }
  }
  await pack([0, text.length], 0);
  return chunks;
}
