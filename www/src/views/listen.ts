// Transcribes a file or the microphone, and shows each segment as it comes.

import type { Model } from 'lanecast';
import { Slot } from '../models/slot.js';
import { lastSource } from '../models/stored.js';
import { closeDevice, openDevice } from '../ui/devices.js';
import { byId, entered, field, follow, make, makeButton, onClick, onPick, setSound } from '../ui/dom.js';
import { Job } from '../ui/job.js';
import { Waveform } from '../ui/waveform.js';

const job = new Job('listen-job', 'record', 'open-sound');
const whisper = new Slot('transcribe', job);
const playback = byId<HTMLAudioElement>('playback');
const waveform = new Waveform(byId('waveform'));

const clock = (seconds: number): string => `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, '0')}`;

function playFrom(seconds: number): void {
  playback.currentTime = seconds;
  // The player itself shows that it cannot play a file.
  if (!playback.hidden) playback.play().catch(() => {});
}

function clear(): void {
  for (const id of ['transcript', 'draft']) byId(id).replaceChildren();
  waveform.clear();
  setSound(playback, undefined);
}

async function transcribe(model: Model, file: Blob | MediaStream): Promise<void> {
  const request = { file, stream: true, response_format: 'verbose_json' } as const;
  for await (const event of await model.audio.transcriptions.create(request, { signal: job.signal })) {
    byId('draft').textContent = event.type === 'transcript.text.partial' ? event.text : '';
    if (event.type !== 'transcript.text.delta' || !event.segment) continue;
    const { start, end, text } = event.segment;
    const time = makeButton(clock(start), () => playFrom(start));
    byId('transcript').append(make('li', '', time, make('span', '', text.trim())));
    waveform.reach(end);
  }
  waveform.reach(Infinity);
  if (!byId('transcript').hasChildNodes()) byId('draft').textContent = 'Nothing was said.';
}

/** It takes the place of a transcription that is running. */
export async function hearFile(file: File): Promise<void> {
  await job.stop();
  const hear = async (model: Model): Promise<void> => {
    job.say(`Transcribing ${file.name}…`);
    setSound(playback, file);
    await waveform.show(file);
    await transcribe(model, file);
  };
  clear();
  await job.run(
    'Starting…',
    () => whisper.use(entered('listener'), {}, hear),
    () => hearFile(file),
  );
}

async function hearMicrophone(): Promise<void> {
  // Before the download, so that a refusal comes at once.
  job.say('Waiting for the microphone…', null);
  const stream = await openDevice('microphone');
  const finish = (): void => {
    closeDevice(stream);
    job.say('Finishing the transcript…');
  };
  const hear = (model: Model): Promise<void> => {
    job.say('Listening…', { label: 'Stop listening', act: finish });
    const recorder = new MediaRecorder(stream);
    recorder.addEventListener('dataavailable', ({ data }) => setSound(playback, data));
    recorder.start();
    waveform.follow(stream);
    return transcribe(model, stream);
  };
  clear();
  await whisper.use(entered('listener'), {}, hear).finally(() => closeDevice(stream));
}

export function setUpListen(): void {
  const record = (): Promise<void> => job.run('Starting…', hearMicrophone, record);
  field('listener').value = lastSource('transcribe') ?? entered('listener');
  follow(byId('heard'));
  onClick('record', record);
  onPick('open-sound', { accept: 'audio/*, video/*' }, ([file]) => file && hearFile(file));
}
