import type { Adapter } from './engine.js';

/** As the options of `lanecast bench`. */
export interface Workload {
  /** Tokens to take in. Default 512. */
  prefill?: number;
  /** Tokens to generate. Default 128. */
  decode?: number;
  /** Tokens in the cache before either starts. */
  depth?: number;
  /** With a temperature of 0.7 and a top-p of 0.95, instead of greedily. */
  sampled?: boolean;
  /** Default 1. */
  runs?: number;
  /** Also measure this many sequences that decode together, up to `parallel`. */
  sequences?: number;
  /** Also time each kernel on the GPU. */
  profile?: boolean;
}

export interface KernelProfile {
  /** The names may change. */
  kernel: string;
  dispatches: number;
  /** Of its smallest dispatch. */
  workgroups: number;
  gpu_seconds: number;
  bytes: number;
  bandwidth_share: number;
}

/** As `lanecast bench --json` prints it. */
export interface Benchmark extends Adapter {
  /** The medians of the runs. */
  prefill_tokens_per_second: number;
  decode_tokens_per_second: number;
  prefill_runs: number[];
  decode_runs: number[];
  host_seconds_per_token: number;
  dispatches_per_token: number;
  /** With `sequences`. The speed is that of all of them together. */
  batch: { decode_tokens_per_second: number; dispatches_per_step: number; dispatches_per_step_of_one: number } | null;
  memory: { peak_bytes: number; weight_bytes: number; cache_bytes: number; scratch_bytes: number } | null;
  /** The slowest kernels first: of the whole prompt, and of one token. */
  profile: { bandwidth_bytes_per_second: number; prefill: KernelProfile[]; decode: KernelProfile[] } | null;
}
