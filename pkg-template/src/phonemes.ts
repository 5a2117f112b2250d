// A Piper voice speaks phonemes. They come from eSpeak NG, which is under the GPL and so is no part of this package.

import type { Phonemize } from './audio-types.js';
import { aborted, LanecastError, toError } from './error.js';
import { node } from './node.js';

/** How the engine has cut a text for a Piper voice. One that reads letters has no `voice`. */
export interface Clauses {
  voice: string | null;
  clauses: { text: string; ending: string }[];
}

const MISSING =
  "a Piper voice needs eSpeak NG for its phonemes: give load the `phonemize` of the npm package 'phonemizer', or in " +
  'Node install the program espeak-ng';

export async function phonemesOf(
  { voice, clauses }: Clauses,
  phonemize: Phonemize | undefined = node?.phonemize,
  signal?: AbortSignal,
): Promise<string | undefined> {
  if (!voice) return undefined;
  if (!phonemize) throw new LanecastError('NOT_FOUND', MISSING);
  let phonemes = '';
  for (const { text, ending } of clauses) {
    try {
      phonemes += [await phonemize(text, voice)].flat().join(' ').trim() + ending;
    } catch (thrown) {
      if (Object(thrown).code === 'ENOENT') throw new LanecastError('NOT_FOUND', MISSING);
      throw new LanecastError('IO', `eSpeak NG failed for the voice ${voice}: ${toError(thrown).message}`);
    }
    if (signal?.aborted) throw aborted();
  }
  return phonemes;
}
