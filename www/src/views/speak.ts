// Speaks a text, and plays each chunk as soon as it is made.

import type { Model, Phonemize } from 'lanecast';
import { Slot } from '../models/slot.js';
import { lastSource } from '../models/stored.js';
import { byId, entered, field, onSubmit, setSound } from '../ui/dom.js';
import { hasCode, Refusal } from '../ui/errors.js';
import { Job } from '../ui/job.js';

const RATE = 24000;
const HEADER = 44;

const job = new Job('speak-job', 'say');
const speaker = new Slot('speak', job);
const player = byId<HTMLAudioElement>('spoken');

const phonemize: Phonemize = async (text, voice) => (await import('phonemizer')).phonemize(text, voice);

/** The header of a streamed WAV has no lengths, which some players need. */
function wholeFile(chunks: Uint8Array<ArrayBuffer>[]): Blob {
  const bytes = chunks.reduce((sum, { length }) => sum + length, 0);
  const header = new DataView((chunks[0] as Uint8Array).buffer);
  header.setUint32(4, bytes - 8, true);
  header.setUint32(HEADER - 4, bytes - HEADER, true);
  return new Blob(chunks, { type: 'audio/wav' });
}

/** Plays the chunks of a WAV back to back. The file is offered as soon as it is whole. */
async function play(sound: ReadableStream<Uint8Array<ArrayBuffer>>, context: AudioContext): Promise<void> {
  const stopped = new Promise((resolve) => job.signal.addEventListener('abort', resolve));
  const reader = sound.getReader();
  const chunks: Uint8Array<ArrayBuffer>[] = [];
  let end = 0;
  let played: Promise<unknown> | undefined;
  for (let next = await reader.read(); !next.done; next = await reader.read()) {
    const samples = new Int16Array(next.value.slice(chunks.length > 0 ? 0 : HEADER).buffer);
    chunks.push(next.value);
    if (samples.length === 0) continue;
    if (!played) job.say('Speaking…');
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.getChannelData(0).set(Float32Array.from(samples, (it) => it / 32768));
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    end = Math.max(end, context.currentTime);
    source.start(end);
    end += buffer.duration;
    played = new Promise((resolve) => source.addEventListener('ended', resolve));
  }
  setSound(player, wholeFile(chunks));
  byId<HTMLAnchorElement>('save-speech').href = player.src;
  byId('speech').hidden = false;
  byId('speech').scrollIntoView({ block: 'nearest' });
  await Promise.race([played, stopped]);
}

async function speak(): Promise<void> {
  const request = { input: field('script').value, voice: field('voice').files?.[0] };
  const mmproj = field('speaker-mmproj').value.trim() || undefined;
  byId('speech').hidden = true;
  setSound(player, undefined);
  if (!request.input.trim()) throw new Refusal('There is no text to speak.', 'Type some.');
  // Safari lets a context play only if a click has made it, and the download comes in between.
  const context = new AudioContext();
  const say = async (model: Model): Promise<void> => {
    job.say('Making the sound…');
    const { body } = await model.audio.speech.create(request, { signal: job.signal });
    await play(body as ReadableStream, context);
  };
  try {
    await speaker.use(entered('speaker'), { mmproj, phonemize }, say);
  } catch (thrown) {
    if (!hasCode(thrown, 'IO') || !thrown.message.includes('eSpeak')) throw thrown;
    throw new Refusal(
      thrown.message.replace(/\. Should be one of.*/s, ''),
      'This page has phonemes for English voices.',
    );
  } finally {
    await context.close();
  }
}

export function setUpSpeak(): void {
  const start = (): Promise<void> => job.run('Starting…', speak, start);
  field('speaker').value = lastSource('speak') ?? entered('speaker');
  onSubmit('speaker-form', start);
}
