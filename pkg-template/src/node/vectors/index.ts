// Here an index runs on the calling thread, which is where the `webgpu` package is, and which a bundle still has.

import '../install.js';
import { engine } from '../../vectors/engine.js';
import { setRuntime } from '../../vectors/runtime.js';
import { DiskPlace } from './disk.js';
import { openFile, saveFile } from './files.js';

export * from '../../vectors/index.js';

setRuntime({ connect: () => ({ call: engine((name) => new DiskPlace(name)), end() {} }), openFile, saveFile });
