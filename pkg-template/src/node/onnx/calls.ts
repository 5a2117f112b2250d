// In the worker of `remote.ts`.

import { type ExternalFile, type Handle, openHere } from '../../onnx/handle.js';
import type { FileType } from '../../onnx/sources.js';
import type { Feed } from '../../onnx/transfer.js';
import type { Handler } from '../../serve.js';

export type SessionCall =
  | { kind: 'open'; model: FileType; external: ExternalFile[]; request: string }
  | { kind: 'prepare'; session: number; fetches: string }
  | { kind: 'run'; session: number; feeds: Feed[]; fetches: string }
  | { kind: 'free'; session: number };

/** Each with where its reports go, which is to its latest call. */
const sessions = new Map<number, { handle: Handle; reports: { to: (report: unknown) => void } }>();
let opened = 0;

export const answer: Handler<SessionCall> = async (call, signal, update) => {
  if (call.kind === 'open') {
    const reports = { to: update };
    const handle = await openHere(call.model, call.external, call.request, (report) => reports.to(report), signal);
    sessions.set(++opened, { handle, reports });
    return [opened, handle.ports];
  }
  const own = sessions.get(call.session);
  if (own) own.reports.to = update;
  if (call.kind === 'prepare') return own?.handle.prepare(call.fetches, signal);
  if (call.kind === 'run') return own?.handle.run(call.feeds, call.fetches, signal);
  sessions.delete(call.session);
  return own?.handle.free();
};
