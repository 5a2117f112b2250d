// The optimized graph, and the passes that made it.

import type { Inspection } from 'lanecast';
import { chatSlot } from '../models/slot.js';
import { byId, make } from '../ui/dom.js';

function showGraph(optimized: Inspection['optimized'] | undefined): void {
  if (!optimized) {
    byId('steps').replaceChildren(make('p', 'muted', 'Load a chat model to see its graph.'));
    return;
  }
  const passes = optimized.passes.filter(({ fired }) => fired > 0);
  const steps = optimized.graph.flatMap(({ times, steps }) => {
    const boxes = steps.map(({ title, detail }) =>
      make('li', 'step', make('b', '', title), make('code', 'muted', detail)),
    );
    return times === 1 ? boxes : make('li', 'layer', make('b', '', `${times} times`), make('ol', 'steps', ...boxes));
  });
  byId('steps').replaceChildren(
    make('h2', '', 'Passes that fired'),
    make('ul', 'passes', ...passes.map(({ name, fired }) => make('li', '', `${name} × ${fired}`))),
    make('h2', '', 'The optimized graph'),
    make('ol', 'steps', ...steps),
  );
}

export function setUpGraph(): void {
  showGraph(undefined);
  chatSlot.onChange(async () => showGraph((await chatSlot.model?.inspect().catch(() => undefined))?.optimized));
}
