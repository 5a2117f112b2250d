// The AI SDK's transcription and speech.

import type {
  SharedV3Warning,
  SpeechModelV3,
  SpeechModelV3CallOptions,
  TranscriptionModelV3,
  TranscriptionModelV3CallOptions,
} from '@ai-sdk/provider';
import { fromBase64 } from '../files.js';
import type { Model } from '../index.js';

/** But for its `response`. */
type Result<Of extends SpeechModelV3 | TranscriptionModelV3> = Omit<Awaited<ReturnType<Of['doGenerate']>>, 'response'>;

const WAV_HEADER = 44;

export async function transcribe(
  model: Model,
  { audio, providerOptions, abortSignal: signal }: TranscriptionModelV3CallOptions,
): Promise<Result<TranscriptionModelV3>> {
  const file = typeof audio === 'string' ? fromBase64(audio) : audio;
  const request = { ...providerOptions?.lanecast, file, response_format: 'verbose_json', stream: false } as const;
  const { text, segments, language, duration } = await model.audio.transcriptions.create(request, { signal });
  return {
    text,
    segments: segments.map(({ text, start, end }) => ({ text, startSecond: start, endSecond: end })),
    language: language || undefined,
    durationInSeconds: duration,
    warnings: [],
  };
}

export async function speak(model: Model, call: SpeechModelV3CallOptions): Promise<Result<SpeechModelV3>> {
  const { text: input, voice, speed, language, outputFormat = 'wav', abortSignal: signal } = call;
  const warnings: SharedV3Warning[] = [];
  const format = outputFormat === 'pcm' ? 'pcm' : 'wav';
  if (format !== outputFormat) warnings.push({ type: 'unsupported', feature: 'outputFormat', details: 'It is wav.' });
  if (call.instructions) warnings.push({ type: 'unsupported', feature: 'instructions' });
  const request = { input, voice, speed, language: language === 'auto' ? undefined : language };
  const response = await model.audio.speech.create(
    { ...request, ...call.providerOptions?.lanecast, response_format: format },
    { signal },
  );
  const file = new DataView(await response.arrayBuffer());
  // The header of a stream has no lengths, which some players need.
  if (format === 'wav') {
    file.setUint32(4, file.byteLength - 8, true);
    file.setUint32(WAV_HEADER - 4, file.byteLength - WAV_HEADER, true);
  }
  return { audio: new Uint8Array(file.buffer), warnings };
}
