// Phonemes from the `espeak-ng` program.

import { execFile } from 'node:child_process';
import { promisify } from 'node:util';

export async function phonemize(text: string, voice: string): Promise<string> {
  const running = promisify(execFile)('espeak-ng', ['-q', '--ipa', '-b', '1', '--stdin', '-v', voice]);
  // If it ends before it has read this, its own message says why.
  running.child.stdin?.on('error', () => {}).end(`${text}\n`);
  return (await running).stdout;
}
