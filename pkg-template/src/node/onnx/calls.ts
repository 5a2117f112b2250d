// In the worker of `remote.ts`.

import type { MessagePort } from 'node:worker_threads';
import { type ExternalFile, type Handle, openHere } from '../../onnx/handle.js';
import type { FileType } from '../../onnx/sources.js';
import type { Feed, Output } from '../../onnx/transfer.js';
import { type Handler, serve } from '../../serve.js';
import type { Transferring } from '../workers.js';

export type SessionCall =
  | { kind: 'open'; model: FileType; external: ExternalFile[]; request: string }
  | { kind: 'prepare'; session: number; fetches: string }
  | ({ kind: 'run'; session: number; feeds: Feed[]; fetches: string } & Transferring)
  | { kind: 'free'; session: number };

export type Results = { outputs: Output[] } & Transferring;

/** Each with where its reports go, which is to its latest call. */
const sessions = new Map<number, { handle: Handle; reports: { to: (report: unknown) => void } }>();
let opened = 0;

const answer: Handler<SessionCall> = async (call, signal, update) => {
  if (call.kind === 'open') {
    const reports = { to: update };
    const handle = await openHere(call.model, call.external, call.request, (report) => reports.to(report), signal);
    sessions.set(++opened, { handle, reports });
    return [opened, handle.ports];
  }
  const own = sessions.get(call.session);
  if (own) own.reports.to = update;
  if (call.kind === 'prepare') return own?.handle.prepare(call.fetches, signal);
  if (call.kind === 'run') {
    const outputs = (await own?.handle.run(call.feeds, call.fetches, signal)) ?? [];
    return { outputs, transfer: outputs.map(([, , data]) => Object(data).buffer) } satisfies Results;
  }
  sessions.delete(call.session);
  return own?.handle.free();
};

export function serveSessions(parent: MessagePort): void {
  const postMessage = (message: unknown): void => parent.postMessage(message, Object(message).value?.transfer);
  serve({ postMessage, addEventListener: parent.addEventListener.bind(parent) }, answer);
}
