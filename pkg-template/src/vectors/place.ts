// Where an index is stored: in the origin private file system, or on Node's disk.

/** Takes a file a piece at a time. */
export interface Sink {
  write(bytes: Uint8Array<ArrayBuffer>): Promise<void>;
}

export interface Draft extends Sink {
  publish(after: number): Promise<boolean>;
  close(): Promise<void>;
}

/** `src/web/vectors.rs` calls it, and `src/vectors/log.rs` says what each call must do. */
export interface Log {
  list(): Promise<number[]>;
  create(snapshot: Uint8Array<ArrayBuffer>): Promise<void>;
  open(number: number): Promise<Blob | undefined>;
  draft(after: number): Promise<Draft | undefined>;
  remove(number: number): Promise<void>;
}

export interface Place extends Log {
  /** Runs one call of the index. */
  hold<T>(mode: 'shared' | 'exclusive', work: () => Promise<T>): Promise<T>;
  delete(): Promise<void>;
}

export const firstNumber = (): number => Math.round(1000 * (performance.timeOrigin + performance.now()));

export const numbersAmong = (names: string[]): number[] =>
  names
    .filter((name) => /^\d+$/.test(name))
    .map(Number)
    .filter(Number.isSafeInteger);
