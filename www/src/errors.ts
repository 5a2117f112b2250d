import { type ErrorCode, LanecastError } from 'lanecast';
import { make } from './dom.js';

const ANOTHER_MODEL = 'Try one of the suggested models.';
const LOAD_AGAIN = 'Load the model again.';
const REMEDIES: Record<ErrorCode, string> = {
  NOT_FOUND: 'Check the name or the address.',
  ACCESS_DENIED: 'Download it yourself and drop it here, or take an open model.',
  EMPTY_FILE: 'Download the file again.',
  TRUNCATED_FILE: 'Download the file again.',
  UNKNOWN_FORMAT: 'Take a GGUF, safetensors or ONNX file.',
  INVALID_MODEL: ANOTHER_MODEL,
  UNSUPPORTED_ARCHITECTURE: ANOTHER_MODEL,
  UNSUPPORTED_OP: ANOTHER_MODEL,
  UNSUPPORTED_WEIGHT_FORMAT: 'Take another quantization of it.',
  TOKENIZER: ANOTHER_MODEL,
  CHAT_TEMPLATE: 'Take its instruct variant, or clear the system prompt.',
  INVALID_ARGUMENT: 'Correct that, and try again.',
  INVALID_IMAGE: 'Attach a smaller image, or a PNG or JPEG.',
  INVALID_AUDIO: 'Take a WAV, FLAC, MP3 or Ogg file instead.',
  INVALID_INDEX: 'Clear the data of this site.',
  UNSUPPORTED_SCHEMA: 'Correct the schema, or clear it.',
  TOKEN_OUT_OF_RANGE: ANOTHER_MODEL,
  CONTEXT_OVERFLOW: 'Shorten the text, or start a new chat.',
  NETWORK: 'Check the connection, and try again. What has been downloaded is kept.',
  IO: 'Pick the file again, or free some disk space.',
  NO_ADAPTER: 'Run it on the CPU.',
  OUT_OF_MEMORY: 'Take a smaller model, or 4-bit weights.',
  GPU: 'Update the browser and the graphics driver, or run it on the CPU.',
  DEVICE_LOST: LOAD_AGAIN,
  NON_FINITE_LOGITS: ANOTHER_MODEL,
  ABORTED: '',
  DISPOSED: LOAD_AGAIN,
  ENGINE_UNAVAILABLE: 'Check the connection, and reload the page.',
  VERSION_MISMATCH: 'Reload the page.',
  INTERNAL: `This is a bug in lanecast. ${LOAD_AGAIN}`,
};

/** Runs `work`, and shows in `box` what went wrong and what to do. An abort is no failure. */
export async function reporting<T>(box: HTMLElement, work: () => Promise<T>): Promise<T | undefined> {
  box.replaceChildren();
  try {
    return await work();
  } catch (thrown) {
    const { code, message } = thrown instanceof LanecastError ? thrown : new LanecastError('INTERNAL', String(thrown));
    if (code !== 'ABORTED') box.replaceChildren(make('p', '', `${code}: ${message}`), make('b', '', REMEDIES[code]));
    return undefined;
  }
}
