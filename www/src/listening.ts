// Transcribes a file or the microphone, and shows each segment as it comes.

import { LanecastError, type Model } from 'lanecast';
import { isSound } from './attachments.js';
import { button, byId, field, make, makeButton } from './dom.js';
import { OwnModel } from './own-model.js';
import { Waveform } from './waveform.js';

const [playback, waveform] = [byId<HTMLAudioElement>('playback'), new Waveform(byId('waveform'))];
let stop: (() => void) | undefined;

const clock = (seconds: number): string => `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, '0')}`;

function offerPlayback(file?: Blob): void {
  const last = playback.src;
  playback.removeAttribute('src');
  playback.load();
  URL.revokeObjectURL(last);
  playback.hidden = !file;
  if (file) playback.src = URL.createObjectURL(file);
}

function playFrom(seconds: number): void {
  playback.currentTime = seconds;
  // The player itself shows that it cannot play a file.
  if (!playback.hidden) playback.play().catch(() => {});
}

async function transcribe(model: Model, file: Blob | MediaStream, signal?: AbortSignal): Promise<void> {
  const request = { file, stream: true, response_format: 'verbose_json' } as const;
  for await (const event of await model.audio.transcriptions.create(request, { signal })) {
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

async function hearFile(model: Model, file: Blob): Promise<void> {
  const running = new AbortController();
  stop = () => running.abort();
  offerPlayback(file);
  await waveform.show(file);
  await transcribe(model, file, running.signal);
}

async function hearMicrophone(model: Model): Promise<void> {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((cause) => {
    throw new LanecastError('INVALID_AUDIO', `the microphone is not available (${cause})`);
  });
  stop = () => {
    for (const track of stream.getTracks()) track.stop();
  };
  const recorder = new MediaRecorder(stream);
  recorder.addEventListener('dataavailable', ({ data }) => offerPlayback(data));
  recorder.start();
  waveform.follow(stream);
  await transcribe(model, stream).finally(stop);
}

export function setUpListening(): void {
  const whisper = new OwnModel(byId('listener-loading'), byId('listen-error'));
  const showBusy = (isBusy: boolean): void => {
    button('record').disabled = button('open-sound').disabled = isBusy;
  };

  /** Without a file, it is the microphone. */
  async function listen(file?: File): Promise<void> {
    if (button('record').disabled) return;
    showBusy(true);
    for (const id of ['transcript', 'draft']) byId(id).replaceChildren();
    waveform.clear();
    offerPlayback();
    await whisper.use(
      field('listener').value.trim(),
      {},
      () => listen(file),
      (model) => {
        button('stop-listening').hidden = false;
        return file ? hearFile(model, file) : hearMicrophone(model);
      },
    );
    button('stop-listening').hidden = true;
    showBusy(false);
  }

  const input = field('sound-file');
  button('record').addEventListener('click', () => listen());
  button('stop-listening').addEventListener('click', () => stop?.());
  button('open-sound').addEventListener('click', () => input.click());
  input.addEventListener('change', () => {
    if (input.files?.[0]) void listen(input.files[0]);
    input.value = '';
  });
  document.addEventListener('drop', (event) => {
    const file = [...(event.dataTransfer?.files ?? [])].find(isSound);
    if (!file) return;
    button('speech-tab').click();
    void listen(file);
  });
}
