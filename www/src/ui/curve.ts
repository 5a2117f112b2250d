// A chart of the loss over the steps of a run.

import type { TrainingProgress } from 'lanecast/train';
import { byId } from './dom.js';

/** Its box is 100 by 100, with no loss at the bottom and the highest at the top. */
export function drawCurve(reports: TrainingProgress[]): void {
  const highest = reports.reduce((most, it) => Math.max(most, it.loss ?? 0, it.heldOutLoss ?? 0), Number.MIN_VALUE);
  for (const [id, key] of [
    ['loss-line', 'loss'],
    ['held-out-line', 'heldOutLoss'],
  ] as const) {
    const points = reports.flatMap(({ step, steps, [key]: loss }) =>
      loss === null ? [] : `${(100 * step) / steps},${100 - (100 * loss) / highest}`,
    );
    byId(id).setAttribute('points', points.join(' '));
  }
  const latest = (key: 'loss' | 'heldOutLoss', name: string): string[] =>
    reports.flatMap((it) => (it[key] === null ? [] : `${name} ${it[key].toFixed(3)}`)).slice(-1);
  byId('losses').textContent = [...latest('loss', 'Loss'), ...latest('heldOutLoss', 'held out (dashed)')].join(', ');
  byId('curve').hidden = reports.length === 0;
}
