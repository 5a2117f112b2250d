// Minifies wasm-bindgen's scripts, which nobody reads. The package's own stay as they are, for stack traces.

import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { minify_sync } from 'terser';

for (const name of readdirSync('pkg/wasm').filter((name) => name.endsWith('_bg.wasm'))) {
  const file = `pkg/wasm/${name.replace('_bg.wasm', '.js')}`;
  // Deno finds the declarations by that comment.
  const { code = '' } = minify_sync(readFileSync(file, 'utf8'), {
    module: true,
    format: { comments: /@ts-self-types/ },
  });
  writeFileSync(file, code);
}
