// What the text module imports to reach the grammar module.
//
// Only the wasm is fetched on demand. Its small script is imported here, because a browser remembers a dynamic
// import that failed, and would not try it again.

import { starter } from './starter.js';
import init from './wasm/grammar.js';

export { createVocabulary } from './wasm/grammar.js';

export const loadGrammarModule = starter(init, () => new URL('./wasm/grammar_bg.wasm', import.meta.url));
