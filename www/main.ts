import { type ChatMessage, LanecastError, type LoadOptions, load, type Model } from 'lanecast';

function element<T extends HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

const page = {
  model: element<HTMLInputElement>('model'),
  quantize: element<HTMLSelectElement>('quantize'),
  load: element<HTMLButtonElement>('load'),
  progress: element<HTMLProgressElement>('progress'),
  status: element('status'),
  log: element('log'),
  prompt: element<HTMLInputElement>('prompt'),
  send: element<HTMLButtonElement>('send'),
  stop: element<HTMLButtonElement>('stop'),
  speed: element('speed'),
};

let model: Model | undefined;
let messages: ChatMessage[] = [];
let running = new AbortController();

function setStatus(text: string, failed = false): void {
  page.status.textContent = text;
  page.status.classList.toggle('failed', failed);
}

function describe({ device, context }: Model): string {
  const warning = device.software ? ' This GPU is emulated in software, so replies will be very slow.' : '';
  return `Ready on ${device.adapter}, with a context of ${context} tokens.${warning}`;
}

/** Runs one job with the forms locked and the Stop button shown. */
async function run(job: (signal: AbortSignal) => Promise<void>): Promise<void> {
  const setBusy = (busy: boolean): void => {
    page.load.disabled = busy;
    page.prompt.disabled = page.send.disabled = busy || !model;
    page.stop.hidden = !busy;
  };
  running = new AbortController();
  setBusy(true);
  try {
    await job(running.signal);
  } catch (error) {
    if (!(error instanceof LanecastError)) throw error;
    if (error.code === 'ABORTED') setStatus('Stopped.');
    else setStatus(`${error.code}: ${error.message}`, true);
  } finally {
    page.progress.hidden = true;
    setBusy(false);
    page.prompt.focus();
  }
}

async function loadModel(signal: AbortSignal): Promise<void> {
  await model?.dispose();
  model = undefined;
  setStatus('Reading the model…');
  page.progress.removeAttribute('value');
  page.progress.hidden = false;
  model = await load(page.model.value.trim(), {
    quantize: page.quantize.value as LoadOptions['quantize'],
    signal,
    onProgress({ loaded, total }) {
      page.progress.value = loaded / Math.max(total, 1);
      setStatus(`Loading ${(loaded / 1e6).toFixed(0)} of ${(total / 1e6).toFixed(0)} MB`);
    },
  });
  messages = [];
  page.log.replaceChildren();
  setStatus(describe(model));
}

function addToLog(role: string, text: string): HTMLElement {
  const entry = Object.assign(document.createElement('p'), { className: role, textContent: text });
  page.log.append(entry);
  entry.scrollIntoView({ block: 'end' });
  return entry;
}

async function reply(signal: AbortSignal): Promise<void> {
  if (!model) return;
  setStatus(describe(model));
  const question = { role: 'user', content: page.prompt.value } as const;
  const request = { messages: [...messages, question], stream: true, stream_options: { include_usage: true } } as const;
  // Until this succeeds the message stays in its field, so an error loses nothing.
  const stream = await model.chat.completions.create(request, { signal });
  page.prompt.value = '';
  addToLog('user', question.content);
  const [thought, answer] = [addToLog('thought', ''), addToLog('assistant', '')];
  // The stream opens with its first token, so the rate is that of decoding alone.
  const start = performance.now();
  let tokens = 0;
  try {
    for await (const { choices, usage } of stream) {
      const { content = '', reasoning_content = '' } = choices[0]?.delta ?? {};
      if (reasoning_content) thought.append(reasoning_content);
      answer.append(content);
      answer.scrollIntoView({ block: 'end' });
      tokens = usage?.completion_tokens ?? tokens + (content || reasoning_content ? 1 : 0);
      const rate = ((tokens - 1) * 1000) / (performance.now() - start);
      if (tokens > 1) page.speed.textContent = `${rate.toFixed(1)} tokens a second`;
    }
  } finally {
    messages.push(question, { role: 'assistant', content: answer.textContent ?? '' });
  }
}

for (const [id, job] of [
  ['loader', loadModel],
  ['composer', reply],
] as const) {
  element(id).addEventListener('submit', (event) => {
    event.preventDefault();
    void run(job);
  });
}
page.stop.addEventListener('click', () => running.abort());
page.model.value = new URLSearchParams(location.search).get('model') ?? page.model.value;
