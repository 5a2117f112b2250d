// Checks the GPU's kernels, and shows a report to paste into a bug.

import { byId, field, onClick, onSubmit } from '../ui/dom.js';
import { Job } from '../ui/job.js';

const job = new Job('check-job', 'check');

async function check(): Promise<void> {
  const verdict = byId('verdict');
  const report = byId('report');
  job.say('Checking the GPU…', null);
  byId('copy-report').hidden = true;
  verdict.replaceChildren();
  report.replaceChildren();
  const { checkDevice } = await import('lanecast/check');
  const result = await checkDevice({ only: field('only').value, onProgress: (line) => report.append(`${line}\n`) });
  verdict.textContent = result.passed
    ? 'This GPU gives the right answers.'
    : 'Some answers are wrong. Please report this.';
  report.textContent = result.report;
  byId('copy-report').hidden = false;
  verdict.scrollIntoView({ block: 'nearest' });
}

export function setUpCheck(): void {
  onSubmit('checker', () => job.run('', check));
  onClick('copy-report', () => navigator.clipboard.writeText(byId('report').textContent));
}
