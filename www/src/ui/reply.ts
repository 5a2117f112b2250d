import type { ChatCompletionChunk, ChatRequest, Model } from 'lanecast';
import { make } from './dom.js';
import { hasCode } from './errors.js';
import type { Job } from './job.js';
import { markdown } from './markdown.js';
import { count } from './units.js';

/** A model's reply as it streams in, with its speed, and the reason if it is not whole. */
export class Reply {
  readonly #thought = make('p', 'thought');
  readonly #answer = make('div', 'assistant');
  readonly #ending = make('p', 'ending');
  readonly #speed = make('p', 'speed');
  readonly element = make('div', 'reply', this.#thought, this.#answer, this.#ending, this.#speed);
  text = '';
  hasStarted = false;

  /** `remedy` is for a reply that reaches the request's limit of tokens. */
  async write(model: Model, request: ChatRequest, job: Job, remedy = ''): Promise<void> {
    job.say('Reading the prompt…');
    const chunks = await model.chat.completions.create(
      { ...request, stream: true, stream_options: { include_usage: true } },
      {
        signal: job.signal,
        onProgress: ({ loaded, total }) => loaded > 0 && job.advance(loaded / total, `${loaded} of ${total} tokens`),
      },
    );
    this.hasStarted = true;
    job.say('Writing…');
    try {
      const { tokens, isCut } = await this.#show(chunks, Boolean(request.response_format));
      if (!isCut) return;
      this.#ending.textContent =
        tokens === request.max_tokens
          ? `Cut off at the limit of ${count(tokens, 'token')}. ${remedy}`
          : 'Cut off, since the model has no room for more.';
    } catch (thrown) {
      this.#ending.textContent = hasCode(thrown, 'ABORTED') ? 'Stopped.' : 'Cut off by an error.';
      throw thrown;
    }
  }

  async #show(
    chunks: AsyncIterable<ChatCompletionChunk>,
    isJson: boolean,
  ): Promise<{ tokens: number; isCut: boolean }> {
    // The stream opens with its first token, so the rate is that of decoding alone.
    const start = performance.now();
    let tokens = 0;
    let isCut = false;
    for await (const { choices, usage, draft } of chunks) {
      const { content = '', reasoning_content = '' } = choices[0]?.delta ?? {};
      this.text += content;
      if (reasoning_content) this.#thought.append(reasoning_content);
      if (content) this.#answer.replaceChildren(...(isJson ? [make('pre', '', this.text)] : markdown(this.text)));
      isCut ||= choices[0]?.finish_reason === 'length';
      tokens = usage?.completion_tokens ?? tokens + (content || reasoning_content ? 1 : 0);
      const rate = ((tokens - 1) * 1000) / Math.max(performance.now() - start, 1);
      const drafted = draft ? ` · ${draft.proposed} drafted, ${draft.accepted} accepted` : '';
      if (tokens > 1) this.#speed.textContent = `${rate.toFixed(1)} tokens a second${drafted}`;
    }
    return { tokens, isCut };
  }
}
