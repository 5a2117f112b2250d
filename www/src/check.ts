// Checks the GPU's kernels, and shows a report to paste into a bug.

import { button, byId, field } from './dom.js';
import { reporting } from './errors.js';

async function check(): Promise<void> {
  const [verdict, report] = [byId('verdict'), byId('report')];
  button('check').disabled = button('copy-report').disabled = true;
  verdict.textContent = 'Checking…';
  report.replaceChildren();
  const result = await reporting(byId('check-error'), async () => {
    const { checkDevice } = await import('lanecast/check');
    return checkDevice({ only: field('only').value, onProgress: (line) => report.append(`${line}\n`) });
  });
  const outcome = result?.passed ? 'This GPU gives the right answers.' : 'Some answers are wrong. Please report this.';
  verdict.textContent = result ? outcome : '';
  if (result) report.textContent = result.report;
  button('check').disabled = false;
  button('copy-report').disabled = !result;
}

export function setUpCheck(): void {
  button('check').addEventListener('click', check);
  button('copy-report').addEventListener('click', () => navigator.clipboard.writeText(byId('report').textContent));
}
