// Orders functions so that each follows those that it most resembles, since gzip looks back only 32 KiB.

/** Functions are compared by their runs of this many bytes. */
const RUN = 8;
/** A run that more functions have is always near. */
const COMMON = 1000;
/** The bytes of code that the next function is compared with. */
const WINDOW = 16_000;

/**
 * @typedef {{ index: number, size: number, runs: Run[], shared: number }} Body
 * @typedef {{ holders: Body[], inWindow: number }} Run
 */

/** @param {Buffer[]} codes */
function indexRuns(codes) {
  /** @type {Map<number, Run>} */
  const known = new Map();
  return codes.map((code, index) => {
    /** @type {Body} */
    const body = { index, size: code.length, runs: [], shared: 0 };
    for (let at = 0; at + RUN <= code.length; at++) {
      const hash = Math.imul(Math.imul(code.readInt32LE(at), 0x9e3779b1) ^ code.readInt32LE(at + 4), 0x85ebca6b) >> 2;
      const run = known.get(hash) ?? { holders: [], inWindow: 0 };
      known.set(hash, run);
      if (run.holders.at(-1) === body) continue;
      run.holders.push(body);
      body.runs.push(run);
    }
    return body;
  });
}

/**
 * Takes a function into the window or out of it, and updates what the others share with the window.
 * @param {Body} body
 * @param {1 | -1} change
 */
function slide(body, change) {
  for (const run of body.runs) {
    const wasInWindow = run.inWindow > 0;
    run.inWindow += change;
    if (run.inWindow > 0 === wasInWindow || run.holders.length > COMMON) continue;
    const weight = change / Math.sqrt(run.holders.length);
    for (const holder of run.holders) holder.shared += weight;
  }
}

/**
 * The indices of the functions, in their new order.
 * @param {Buffer[]} codes
 */
export function orderByLikeness(codes) {
  const left = indexRuns(codes);
  /** @param {Body} body */
  const likeness = (body) => body.shared / (body.runs.length + RUN);
  const order = [];
  for (let oldest = 0, bytes = 0; left.length > 0; ) {
    const next = left.reduce((best, body) => (likeness(body) > likeness(best) ? body : best));
    left.splice(left.indexOf(next), 1);
    order.push(next);
    slide(next, 1);
    for (bytes += next.size; bytes > WINDOW && order[oldest] !== next; oldest++) {
      bytes -= order[oldest].size;
      slide(order[oldest], -1);
    }
  }
  return order.map((body) => body.index);
}
