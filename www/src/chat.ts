import { type ChatCompletionChunk, type ChatMessage, type ChatRequest, LanecastError, type Model } from 'lanecast';
import { attached, detach, offerImages, setUpAttachments, thumbnail } from './attachments.js';
import { button, byId, field, make, onSubmit } from './dom.js';
import { reporting } from './errors.js';
import { markdown } from './markdown.js';
import { showRate } from './meters.js';

interface Question {
  text: string;
  images: Blob[];
}

interface Turn {
  question: Question;
  answer: string;
  elements: HTMLElement[];
}

const [log, prompt] = [byId('log'), field('prompt')];
let model: Model | undefined;
const turns: Turn[] = [];
let running: AbortController | undefined;

/** The conversation goes on with another model. */
export function chatWith(next: Model | undefined): void {
  running?.abort();
  model = next;
  updateButtons();
  if (model) prompt.focus({ preventScroll: true });
}

function updateButtons(): void {
  button('send').disabled = !model;
  button('send').hidden = Boolean(running);
  button('stop').hidden = !running;
  offerImages(Boolean(model?.takesImages));
  button('clear').disabled = Boolean(running) || turns.length === 0;
  button('regenerate').disabled = button('clear').disabled || !model;
  // A screen reader then reads the reply once, when it is whole.
  log.ariaBusy = String(Boolean(running));
}

function responseFormat(): ChatRequest['response_format'] {
  const text = field('schema').value.trim();
  try {
    return text ? { type: 'json_schema', json_schema: { schema: JSON.parse(text) } } : undefined;
  } catch (cause) {
    throw new LanecastError('UNSUPPORTED_SCHEMA', `the schema is not JSON (${cause})`);
  }
}

function toMessage({ text, images }: Question): ChatMessage {
  const parts = images.map((url) => ({ type: 'image_url', image_url: { url } }) as const);
  return { role: 'user', content: [...parts, { type: 'text', text }] };
}

function request(earlier: Turn[], question: Question): ChatRequest & { stream: true } {
  const number = (id: string): number | undefined => (field(id).value ? field(id).valueAsNumber : undefined);
  const system = field('system').value.trim();
  const messages: ChatMessage[] = system ? [{ role: 'system', content: system }] : [];
  for (const turn of earlier) {
    messages.push(toMessage(turn.question), { role: 'assistant', content: turn.answer });
  }
  return {
    messages: [...messages, toMessage(question)],
    temperature: number('temperature'),
    top_p: number('top-p'),
    max_tokens: number('max-tokens'),
    seed: number('seed'),
    response_format: responseFormat(),
    stream: true,
    stream_options: { include_usage: true },
  };
}

/** Drops the turns from `kept` on. */
function cut(kept: number): void {
  for (const element of turns.splice(kept).flatMap((turn) => turn.elements)) element.remove();
}

async function show(question: Question, chunks: AsyncIterable<ChatCompletionChunk>, isJson: boolean): Promise<void> {
  const [thought, answer] = [make('p', 'thought'), make('div', 'assistant')];
  const asked = make('p', 'user', ...question.images.map(thumbnail), question.text);
  const turn = { question, answer: '', elements: [asked, thought, answer] };
  turns.push(turn);
  log.append(...turn.elements);
  log.scrollTop = log.scrollHeight;
  // The stream opens with its first token, so the rate is that of decoding alone.
  const start = performance.now();
  let tokens = 0;
  for await (const { choices, usage } of chunks) {
    const { content = '', reasoning_content = '' } = choices[0]?.delta ?? {};
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    turn.answer += content;
    if (reasoning_content) thought.append(reasoning_content);
    answer.replaceChildren(...(isJson ? [make('pre', '', turn.answer)] : markdown(turn.answer)));
    if (follows) log.scrollTop = log.scrollHeight;
    tokens = usage?.completion_tokens ?? tokens + (content || reasoning_content ? 1 : 0);
    if (tokens > 1) showRate(((tokens - 1) * 1000) / Math.max(performance.now() - start, 1));
  }
}

/** Answers `question` after the first `kept` turns. Until the reply starts, nothing is changed or lost. */
async function ask(kept: number, question: Question, onStart = (): void => {}): Promise<void> {
  if (!model || running) return;
  const { completions } = model.chat;
  running = new AbortController();
  const { signal } = running;
  updateButtons();
  prompt.focus({ preventScroll: true });
  await reporting(byId('chat-error'), async () => {
    const body = request(turns.slice(0, kept), question);
    const chunks = await completions.create(body, { signal });
    cut(kept);
    onStart();
    await show(question, chunks, Boolean(body.response_format));
  });
  running = undefined;
  updateButtons();
}

export function setUpChat(): void {
  setUpAttachments();
  onSubmit('composer', () => {
    const question = { text: prompt.value, images: attached() };
    return ask(turns.length, question, () => {
      if (prompt.value === question.text) prompt.value = '';
      question.images.forEach(detach);
    });
  });
  prompt.addEventListener('keydown', (event) => {
    if (event.key === 'Escape') running?.abort();
    if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    prompt.form?.requestSubmit();
  });
  // The browser can point at a wrong setting only if that is in view.
  const settings = byId<HTMLDetailsElement>('settings');
  settings.addEventListener('invalid', () => settings.toggleAttribute('open', true), { capture: true });
  button('regenerate').addEventListener('click', () => {
    const last = turns.at(-1);
    if (last) void ask(turns.length - 1, last.question);
  });
  button('stop').addEventListener('click', () => {
    running?.abort();
    prompt.focus();
  });
  button('clear').addEventListener('click', () => {
    cut(0);
    byId('chat-error').replaceChildren();
    updateButtons();
    prompt.focus();
  });
}
