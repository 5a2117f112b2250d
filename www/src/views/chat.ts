import type { ChatMessage, ChatRequest } from 'lanecast';
import { chatModel, chatSlot } from '../models/slot.js';
import { byId, field, follow, hasKeyboard, make, onClick, onSubmit } from '../ui/dom.js';
import { Refusal } from '../ui/errors.js';
import { Job } from '../ui/job.js';
import { Reply } from '../ui/reply.js';
import { attach, setUpAttachments, takeAttached, thumbnail } from './attachments.js';

interface Question {
  text: string;
  images: File[];
}

interface Turn {
  question: Question;
  reply: Reply;
  element: HTMLElement;
}

const log = byId('log');
const prompt = field('prompt');
const job = new Job('chat-job', 'send', 'regenerate');
const toEnd = follow(log);
let turns: Turn[] = [];

function showTurns(next: Turn[]): void {
  turns = next;
  log.replaceChildren(...turns.map(({ element }) => element));
  byId('welcome').hidden = turns.length > 0;
  byId('clear').hidden = byId('regenerate').hidden = turns.length === 0;
  toEnd();
}

function showSettings(isOpen: boolean): void {
  byId('settings').hidden = !isOpen;
  byId('toggle-settings').ariaExpanded = String(isOpen);
}

function responseFormat(): ChatRequest['response_format'] {
  const text = field('schema').value.trim();
  try {
    return text ? { type: 'json_schema', json_schema: { schema: JSON.parse(text) } } : undefined;
  } catch (cause) {
    throw new Refusal(`The schema is not JSON: ${cause}`, 'Correct the schema under Settings, or clear it.');
  }
}

function toMessage({ text, images }: Question): ChatMessage {
  const parts = images.map((url) => ({ type: 'image_url', image_url: { url } }) as const);
  return { role: 'user', content: [...parts, { type: 'text', text }] };
}

function request(earlier: Turn[], question: Question): ChatRequest {
  const number = (id: string): number | undefined => (field(id).value ? field(id).valueAsNumber : undefined);
  const system = field('system').value.trim();
  const messages: ChatMessage[] = system ? [{ role: 'system', content: system }] : [];
  for (const turn of earlier) messages.push(toMessage(turn.question), { role: 'assistant', content: turn.reply.text });
  return {
    messages: [...messages, toMessage(question)],
    temperature: number('temperature'),
    top_p: number('top-p'),
    max_tokens: number('max-tokens'),
    seed: number('seed'),
    response_format: responseFormat(),
  };
}

/** Answers `question` after the turns `earlier`. If no reply starts, the log is put back and `giveBack` is called. */
function ask(earlier: Turn[], question: Question, giveBack = (): void => {}): Promise<void> {
  return job.run('Sending…', async () => {
    const before = turns;
    const reply = new Reply();
    const asked = make('p', 'user', ...question.images.map(thumbnail), question.text);
    // A screen reader then reads the reply once, when it is whole.
    log.ariaBusy = 'true';
    showSettings(false);
    showTurns([...earlier, { question, reply, element: make('div', 'turn', asked, reply.element) }]);
    try {
      await reply.write(chatModel(), request(earlier, question), job, 'Raise “Most tokens” under Settings.');
    } finally {
      log.ariaBusy = 'false';
      if (!reply.hasStarted) {
        showTurns(before);
        giveBack();
      }
    }
  });
}

function send(): void {
  if (job.isRunning) return;
  const question = { text: prompt.value.trim(), images: takeAttached() };
  prompt.value = '';
  if (!question.text && question.images.length === 0) return;
  byId(hasKeyboard() ? 'prompt' : 'send').focus();
  void ask(turns, question, () => {
    prompt.value = [question.text, prompt.value].filter(Boolean).join('\n');
    attach(question.images);
  });
}

export function setUpChat(): void {
  setUpAttachments();
  // The conversation goes on with the next model.
  chatSlot.onChange(async () => {
    byId('needs-model').hidden = Boolean(chatSlot.model);
    await job.reset();
  });
  onSubmit('composer', send);
  prompt.addEventListener('keydown', (event) => {
    if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    prompt.form?.requestSubmit();
  });
  onClick('toggle-settings', () => showSettings(Boolean(byId('settings').hidden)));
  // The browser can point at a wrong setting only if that is in view.
  byId('settings').addEventListener('invalid', () => showSettings(true), { capture: true });
  onClick('regenerate', () => {
    const last = turns.at(-1);
    if (last && prompt.form?.reportValidity()) void ask(turns.slice(0, -1), last.question);
  });
  onClick('clear', async () => {
    await job.reset();
    showTurns([]);
    prompt.focus();
  });
}
