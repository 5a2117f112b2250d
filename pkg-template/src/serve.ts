// Answers the calls of a `Channel`, in its worker.

import type { Engine, Pull } from './engine.js';
import { toError } from './error.js';
import type { Answer, Call, Piece, ToWorker } from './protocol.js';

export type Handler<Own> = (call: Own, signal: AbortSignal, update: (value: unknown) => void, pull: Pull) => unknown;

interface Parent {
  postMessage(message: unknown): void;
  addEventListener(type: 'message', listener: (event: Event) => void): void;
}

export function serve<Own extends { kind: string }>(parent: Parent, handle: Handler<Own>): void {
  const running = new Map<number, AbortController>();
  const pulling = new Map<number, (piece: Piece) => void>();

  parent.addEventListener('message', async (event) => {
    const { id, ...message } = (event as MessageEvent<{ id: number } & ToWorker<Call>>).data;
    if (message.kind === 'abort') return running.get(id)?.abort();
    if (message.kind === 'piece') return pulling.get(id)?.(message);
    const send = (answer: Answer): void => parent.postMessage({ id, ...answer });
    const pull: Pull = async () => {
      send({ kind: 'pull' });
      const { bytes, problem } = await new Promise<Piece>((resolve) => pulling.set(id, resolve));
      if (problem !== undefined) throw new Error(problem);
      return bytes;
    };
    const call = new AbortController();
    running.set(id, call);
    try {
      const update = (value: unknown): void => send({ kind: 'update', value });
      send({ kind: 'done', value: await handle(message as unknown as Own, call.signal, update, pull) });
    } catch (thrown) {
      const { code, message } = toError(thrown);
      send({ kind: 'failed', failure: { code, message } });
    }
    running.delete(id);
    pulling.delete(id);
  });
}

export const callsOf =
  (engine: Engine): Handler<Call> =>
  (call, signal, update, pull) => {
    switch (call.kind) {
      case 'load':
        return engine.load(call.sources, call.request, update, signal);
      case 'create':
        return engine.create(call.request, call.hasFile ? pull : undefined, update, signal);
      case 'setLora': {
        const { source } = call;
        return engine.setLora(
          Array.isArray(source) ? source.map(([name, bytes]) => new File([bytes], name)) : source,
          signal,
        );
      }
      case 'finetune':
        return engine.finetune(call.run, update, signal);
      case 'bench':
        return engine.bench(call.request, signal);
      case 'inspect':
        return engine.inspect();
      case 'dispose':
        return engine.dispose();
    }
  };
