// Makes pkg/ a package of its own. The repository's package.json is for an install from git, which builds it.

import { readFileSync, writeFileSync } from 'node:fs';

const manifest = JSON.parse(readFileSync('package.json', 'utf8').replaceAll('pkg/', ''));
writeFileSync('pkg/package.json', `${JSON.stringify({ ...manifest, scripts: undefined }, null, 2)}\n`);
