// The entry of an index's worker.

import { serve } from '../serve.js';
import type { Call } from './calls.js';
import { engine } from './engine.js';
import { OpfsPlace } from './opfs.js';

const answer = engine((name) => new OpfsPlace(name));

serve<Call>(globalThis, (call, _signal, update) => answer(call, async (bytes) => update(bytes)));
