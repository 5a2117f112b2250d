// OpenAI's shapes for sound, as far as lanecast supports them. Times are in seconds.

import type { RequestOptions } from './openai-types.js';

/** A file, by an address or itself; or decoded sound. A Float32Array is one channel at 16 kHz. */
export type AudioSource = string | URL | Blob | ArrayBuffer | Uint8Array | AudioBuffer | Float32Array;

export interface TranscriptionRequest {
  /** A MediaStream is heard until its tracks end. With `stream`, it gives partial texts on the way. */
  file: AudioSource | MediaStream;
  /** A code such as `en`. Default: detected. */
  language?: string | null;
  /** Text that the recording is taken to follow, which sets its spellings and style. */
  prompt?: string | null;
  temperature?: number | null;
  response_format?: 'json' | 'verbose_json' | 'text' | 'srt' | 'vtt' | null;
  /** For `verbose_json`, which always has segments. */
  timestamp_granularities?: readonly ('word' | 'segment')[] | null;
  stream?: boolean | null;
  /** Ignored: the model is the one that was loaded. */
  model?: string;
}

interface Segment {
  id: number;
  seek: number;
  start: number;
  end: number;
  text: string;
  tokens: number[];
  temperature: number;
  avg_logprob: number;
  compression_ratio: number;
  no_speech_prob: number;
}

interface Word {
  word: string;
  start: number;
  end: number;
}

export interface Transcription {
  text: string;
  usage: { type: 'duration'; seconds: number };
}

export interface VerboseTranscription extends Transcription {
  task: 'transcribe' | 'translate';
  /** A code. Empty if none was given, and nothing was said. */
  language: string;
  duration: number;
  segments: Segment[];
  words?: Word[];
}

/** A delta is final. A partial text follows the deltas, and the next one replaces it. */
export type TranscriptionEvent =
  | { type: 'transcript.text.delta'; delta: string; segment?: Segment; words?: Word[] }
  | { type: 'transcript.text.partial' | 'transcript.text.done'; text: string };

type Whole<Format> = TranscriptionRequest & { stream?: false | null } & Format;

export interface Transcriptions {
  /** Leaving the stream early stops the transcription. */
  create(
    request: TranscriptionRequest & { stream: true },
    options?: RequestOptions,
  ): Promise<AsyncIterable<TranscriptionEvent>>;
  create(request: Whole<{ response_format: 'text' | 'srt' | 'vtt' }>, options?: RequestOptions): Promise<string>;
  create(request: Whole<{ response_format: 'verbose_json' }>, options?: RequestOptions): Promise<VerboseTranscription>;
  create(request: Whole<{ response_format?: 'json' | null }>, options?: RequestOptions): Promise<Transcription>;
}

/** Gives eSpeak NG's IPA for a text, whole or in parts. `voice` is one of its own, such as `en-us`. */
export type Phonemize = (text: string, voice: string) => string | string[] | Promise<string | string[]>;

export interface SpeechRequest {
  input: string;
  /** For a Piper voice: what to say in place of `input`, as IPA with punctuation. */
  phonemes?: string | null;
  /** A recording to imitate, or one of a Piper voice's speakers. `default`, and each of OpenAI's names, is the model's own. */
  voice?: AudioSource | null;
  /** For a Piper voice, from 0.25 to 4. Default 1. */
  speed?: number | null;
  /** Both are one channel of 16-bit samples at 24 kHz. Default `wav`. */
  response_format?: 'wav' | 'pcm' | null;
  /** For Qwen3-TTS. Default `en`. */
  language?: string | null;
  temperature?: number | null;
  seed?: number | null;
  /** Stop after this many frames of 80 ms. */
  max_frames?: number | null;
  /** Ignored: the model is the one that was loaded. */
  model?: string;
}

export interface Audio {
  readonly transcriptions: Transcriptions;
  /** As `transcriptions`, into English. */
  readonly translations: Transcriptions;
  /** The response's body streams while the sound is made. Cancelling it stops that. */
  readonly speech: { create(request: SpeechRequest, options?: RequestOptions): Promise<Response> };
}
