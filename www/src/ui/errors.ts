import { type ErrorCode, LanecastError } from 'lanecast';

const ANOTHER_MODEL = 'Take a suggested model instead.';
const LOAD_AGAIN = 'Try again, or load the model anew.';
const REMEDIES: Record<ErrorCode, string> = {
  NOT_FOUND: 'Check the name or the address.',
  ACCESS_DENIED: 'Check the name. If the model is gated, download it yourself and open its files.',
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

/** A failure with a remedy of its own. */
export class Refusal extends Error {
  readonly remedy: string;

  constructor(message: string, remedy: string) {
    super(message);
    this.remedy = remedy;
  }
}

export const hasCode = (thrown: unknown, ...codes: ErrorCode[]): thrown is LanecastError =>
  thrown instanceof LanecastError && codes.includes(thrown.code);

/** What went wrong, and what to do. */
export function explain(thrown: unknown): Refusal {
  if (thrown instanceof Refusal) return thrown;
  const { code, message } = thrown instanceof LanecastError ? thrown : new LanecastError('INTERNAL', String(thrown));
  return new Refusal(`${code}: ${message}`, REMEDIES[code]);
}
