// Runs one job for browser.py, and answers on the console.
import { reports } from './watch.js';

const answer = console.info;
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

run(JSON.parse(decodeURIComponent(location.hash.slice(1))))
  .catch((thrown) => ({ error: String(thrown?.message ?? thrown) }))
  .then((outcome) => answer(`outcome ${JSON.stringify({ ...outcome, log })}`));
