/** docs/errors.md gives the cause of each, and its remedy. */
export type ErrorCode =
  | 'NOT_FOUND'
  | 'ACCESS_DENIED'
  | 'EMPTY_FILE'
  | 'TRUNCATED_FILE'
  | 'UNKNOWN_FORMAT'
  | 'INVALID_MODEL'
  | 'UNSUPPORTED_ARCHITECTURE'
  | 'UNSUPPORTED_OP'
  | 'UNSUPPORTED_WEIGHT_FORMAT'
  | 'TOKENIZER'
  | 'CHAT_TEMPLATE'
  | 'INVALID_ARGUMENT'
  | 'INVALID_IMAGE'
  | 'INVALID_AUDIO'
  | 'INVALID_INDEX'
  | 'UNSUPPORTED_SCHEMA'
  | 'TOKEN_OUT_OF_RANGE'
  | 'CONTEXT_OVERFLOW'
  | 'NETWORK'
  | 'IO'
  | 'NO_ADAPTER'
  | 'OUT_OF_MEMORY'
  | 'GPU'
  | 'DEVICE_LOST'
  | 'NON_FINITE_LOGITS'
  | 'ABORTED'
  | 'DISPOSED'
  | 'ENGINE_UNAVAILABLE'
  | 'VERSION_MISMATCH'
  | 'INTERNAL';

/** Every failure. The code is stable; the message is for people. */
export class LanecastError extends Error {
  override readonly name = 'LanecastError';
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string) {
    super(message);
    this.code = code;
  }
}

/** An error as it leaves the wasm module or the worker. */
export interface Failure {
  code: ErrorCode;
  message: string;
}

export function toError(thrown: unknown): LanecastError {
  if (thrown instanceof LanecastError) return thrown;
  const { code, message } = Object(thrown) as Partial<Failure>;
  return new LanecastError(typeof code === 'string' ? code : 'INTERNAL', message ?? String(thrown));
}

export function invalid(message: string): LanecastError {
  return new LanecastError('INVALID_ARGUMENT', message);
}

export function aborted(): LanecastError {
  return new LanecastError('ABORTED', 'the call was aborted');
}

export function disposed(): LanecastError {
  return new LanecastError('DISPOSED', 'the model has been disposed');
}
