// Runs one job for browser.py, and posts the answer.
import { reports } from './watch.js';

/** @type {string[]} */
const log = [];
for (const level of /** @type {const} */ (['debug', 'log', 'info', 'warn', 'error'])) {
  console[level] = (...parts) => log.push(parts.join(' '));
}

/** Headless Chromium may replace its first GPU process, so an adapter must still be there after a while. */
async function settledAdapter() {
  for (let tries = 0, streak = 0; tries < 40; tries++) {
    const adapter = await navigator.gpu?.requestAdapter({ powerPreference: 'high-performance' });
    streak = adapter ? streak + 1 : 0;
    if (adapter && streak >= (adapter.info.isFallbackAdapter ? 2 : 10)) return adapter;
    await new Promise((resolve) => setTimeout(resolve, 250));
  }
  throw new Error('Chromium offers no WebGPU adapter');
}

/** @param {import('./job.js').Job} job */
async function run(job) {
  const adapter = await settledAdapter();
  if (job.task === 'adapter') return { f16: adapter.features.has('shader-f16') };
  const tasks = await import(`./${job.module}.js`);
  return { ...(await tasks[job.task](job)), watched: await reports() };
}

const job = JSON.parse(decodeURIComponent(location.hash.slice(1)));
// The server keeps this open, to see if the page crashes.
fetch(job.mailbox, { method: 'POST' });
run(job)
  .catch((thrown) => ({ error: String(thrown?.message ?? thrown) }))
  .then((outcome) => fetch(job.mailbox, { method: 'POST', body: JSON.stringify({ ...outcome, log }) }));
