// Speaks a text, and plays each chunk as soon as it is made.

import type { Model } from 'lanecast';
import { button, byId, field, onSubmit } from './dom.js';
import { OwnModel } from './own-model.js';

const [RATE, HEADER] = [24000, 44];

/** Plays the chunks of a WAV back to back, and gives the whole file once it has been heard. */
async function play(sound: ReadableStream<Uint8Array<ArrayBuffer>>, signal: AbortSignal): Promise<Blob> {
  const [context, reader, chunks] = [new AudioContext(), sound.getReader(), [] as Uint8Array<ArrayBuffer>[]];
  let [end, played] = [0, Promise.resolve<unknown>(undefined)];
  try {
    for (let next = await reader.read(); !next.done; next = await reader.read()) {
      const samples = new Int16Array(next.value.slice(chunks.length > 0 ? 0 : HEADER).buffer);
      chunks.push(next.value);
      if (samples.length === 0) continue;
      const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
      buffer.copyToChannel(
        Float32Array.from(samples, (it) => it / 32768),
        0,
      );
      const source = new AudioBufferSourceNode(context, { buffer });
      source.connect(context.destination);
      end = Math.max(end, context.currentTime);
      source.start(end);
      end += buffer.duration;
      played = new Promise((resolve) => source.addEventListener('ended', resolve));
    }
    await Promise.race([played, new Promise((resolve) => signal.addEventListener('abort', resolve))]);
    return new Blob(chunks, { type: 'audio/wav' });
  } finally {
    await context.close();
  }
}

export function setUpSpeaking(): void {
  const speaker = new OwnModel(byId('speaker-loading'), byId('speak-error'));
  const link = byId<HTMLAnchorElement>('save-speech');
  let running = new AbortController();

  async function say(model: Model): Promise<Blob> {
    running = new AbortController();
    button('stop-speaking').hidden = false;
    const request = { input: field('script').value, voice: field('voice').files?.[0] };
    const { body } = await model.audio.speech.create(request, { signal: running.signal });
    return play(body as ReadableStream, running.signal);
  }

  async function speak(): Promise<void> {
    if (button('speak').disabled) return;
    button('speak').disabled = link.hidden = true;
    URL.revokeObjectURL(link.href);
    const mmproj = field('speaker-mmproj').value.trim() || undefined;
    const file = await speaker.use(field('speaker').value.trim(), { mmproj }, speak, say);
    if (file) link.href = URL.createObjectURL(file);
    [link.hidden, button('speak').disabled, button('stop-speaking').hidden] = [!file, false, true];
  }

  button('stop-speaking').addEventListener('click', () => running.abort());
  onSubmit('speaker-form', speak);
}
