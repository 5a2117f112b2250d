import type { LoadProgress } from 'lanecast';
import type { Job } from '../ui/job.js';
import { duration, size } from '../ui/units.js';

/** In milliseconds. The speed is that of the last `WINDOW` ticks, and shows from `LEAST` on. */
const TICK = 500;
const [WINDOW, LEAST] = [10, 3];

/** Shows a load's bytes, its speed and the time that is left. It goes by the clock, so that a stall shows too. */
export class DownloadMeter {
  readonly #job: Job;
  readonly #timer: number;
  #latest: LoadProgress | undefined;
  #samples: { time: number; downloaded: number }[] = [];

  constructor(job: Job, onTick: () => void) {
    this.#job = job;
    this.#timer = setInterval(() => {
      this.#tick();
      onTick();
    }, TICK);
  }

  readonly onProgress = (progress: LoadProgress): void => {
    this.#latest = progress;
  };

  stop(): void {
    clearInterval(this.#timer);
  }

  #tick(): void {
    if (!this.#latest) return;
    const { loaded, total, downloaded } = this.#latest;
    // What comes from the cache says nothing of the network.
    if (downloaded > 0) this.#samples = [...this.#samples.slice(-WINDOW), { time: performance.now(), downloaded }];
    const figures = `${size(loaded)} of ${size(total)}${this.#pace(total - loaded)}`;
    this.#job.advance(loaded / Math.max(total, 1), total - loaded > 1 ? figures : 'Preparing the model…');
  }

  #pace(bytesLeft: number): string {
    const first = this.#samples[0];
    const last = this.#samples.at(-1);
    if (!first || !last || this.#samples.length < LEAST) return '';
    const rate = (1000 * (last.downloaded - first.downloaded)) / (last.time - first.time);
    return rate > 0 ? ` · ${size(rate)}/s · ${duration(bytesLeft / rate)} left` : ' · waiting';
  }
}
