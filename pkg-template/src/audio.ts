// `model.audio`: sound in and out.

import type { AudioSource, Phonemize, SpeechRequest, TranscriptionRequest } from './audio-types.js';
import { fromBase64, toBase64 } from './files.js';
import { listen } from './microphone.js';
import { send } from './openai.js';
import type { RequestOptions } from './openai-types.js';
import { type Clauses, phonemesOf } from './phonemes.js';
import type { Queue } from './queue.js';
import { toWav } from './wav.js';

const [HEARING_RATE, SPEECH_RATE] = [16000, 24000];

/** No more of a file than this is in the engine at once. */
const PIECE = 1 << 20;

async function* pieces(file: Blob): AsyncGenerator<Uint8Array> {
  for (let at = 0; at < file.size; at += PIECE) yield new Uint8Array(await file.slice(at, at + PIECE).arrayBuffer());
}

export async function transcribe(
  queue: Queue,
  endpoint: 'transcriptions' | 'translations',
  request: TranscriptionRequest | undefined,
  options?: RequestOptions,
): Promise<unknown> {
  const { file, ...body } = request ?? { file: undefined };
  if (typeof MediaStream !== 'undefined' && file instanceof MediaStream) {
    return send(queue, endpoint, { ...body, live: Boolean(request?.stream) }, options, listen(file));
  }
  const wav = file ? await toWav(file as AudioSource, HEARING_RATE, options?.signal) : undefined;
  return send(queue, endpoint, body, options, wav && pieces(wav));
}

export async function speak(
  queue: Queue,
  phonemize: Phonemize | undefined,
  request: SpeechRequest | undefined,
  options?: RequestOptions,
): Promise<Response> {
  const { input, voice, response_format } = request ?? {};
  const piper = (await send(queue, 'clauses', { input }, options)) as Clauses | null;
  const phonemes = request?.phonemes ?? (piper && (await phonemesOf(piper, phonemize, options?.signal)));
  // Another model's names have only letters.
  const isRecording = voice && !(typeof voice === 'string' && (piper || /^[a-z]+$/i.test(voice)));
  const url = isRecording ? `data:;base64,${await toBase64(await toWav(voice, SPEECH_RATE, options?.signal))}` : voice;
  const events = (await send(queue, 'speech', { ...request, phonemes, voice: url }, options)) as AsyncGenerator<{
    audio?: string;
  }>;
  const body = new ReadableStream<Uint8Array>({
    async pull(controller) {
      const { value } = await events.next();
      if (value?.audio) controller.enqueue(fromBase64(value.audio));
      else controller.close();
    },
    cancel: () => events.return(undefined).then(() => {}),
  });
  return new Response(body, { headers: { 'content-type': `audio/${response_format ?? 'wav'}` } });
}
