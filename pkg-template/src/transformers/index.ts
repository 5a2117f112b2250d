// Makes transformers.js run its models on lanecast.

import './runtime.js';
import { offerDevices } from './devices.js';

// A bundler that gives the library a chunk of its own, as Vite's dev server does, would move a static import ahead of
// the runtime. With `await`, one that puts it further down in this chunk would not have run it yet.
void import('@huggingface/transformers').then(({ BertModel, env }) => offerDevices({ BertModel, env }));
