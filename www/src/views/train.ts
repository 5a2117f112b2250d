// Trains a LoRA adapter for the chat model, and lets that chat with it.

import { type Example, finetune, removeCheckpoints, type TrainingProgress } from 'lanecast/train';
import { chatModel, chatSlot } from '../models/slot.js';
import { drawCurve } from '../ui/curve.js';
import { byId, field, make, onClick, onPick, onSubmit } from '../ui/dom.js';
import { hasCode, Refusal } from '../ui/errors.js';
import { Job, Paused } from '../ui/job.js';

const job = new Job('train-job', 'start-training', 'open-examples');
let adapter: File[] = [];

function typedExamples(): Example[] {
  return field('examples')
    .value.split('\n')
    .flatMap((line, index): Example[] => {
      if (!line.trim()) return [];
      const [, question, answer] = /^\s*([^|]*[^|\s])\s*\|\s*(.*\S)/.exec(line) ?? [];
      if (!question || !answer)
        throw new Refusal(`Line ${index + 1} is no example.`, 'Write a question, a | and its answer.');
      const messages = [
        { role: 'user', content: question },
        { role: 'assistant', content: answer },
      ] as const;
      return [{ messages }];
    });
}

function offer(files: File[]): void {
  adapter = files;
  for (const link of byId('adapter-files').querySelectorAll('a')) URL.revokeObjectURL(link.href);
  const link = (file: File): HTMLElement =>
    Object.assign(make('a', '', `Save ${file.name}`), { href: URL.createObjectURL(file), download: file.name });
  byId('adapter-files').replaceChildren(...files.map(link));
  byId('adapter').hidden = files.length === 0;
  field('uses-adapter').checked = true;
}

/** `reports` are those of the run so far, if it was paused. */
async function train(data: Example[] | File, steps: number, reports: TrainingProgress[]): Promise<void> {
  const model = chatModel();
  const { source, options } = chatSlot.origin;
  const onProgress = (report: TrainingProgress): void => {
    reports.push(report);
    drawCurve(reports);
    const speed = report.tokensPerSecond === null ? '' : `, ${report.tokensPerSecond.toFixed(0)} tokens a second`;
    job.advance(report.step / report.steps, `Step ${report.step} of ${report.steps}${speed}`);
  };
  job.say('Training…', { label: 'Pause', act: () => job.stop() });
  drawCurve(reports);
  try {
    offer(await finetune(source, { ...options, data, steps, onProgress, signal: job.signal }));
  } catch (thrown) {
    throw hasCode(thrown, 'ABORTED') ? new Paused(`Paused at step ${reports.at(-1)?.step ?? 0}.`) : thrown;
  }
  await model.setLora(adapter);
  byId('adapter').scrollIntoView({ block: 'nearest' });
}

function start(file?: File): Promise<void> {
  const reports: TrainingProgress[] = [];
  const steps = field('train-steps').valueAsNumber;
  let data: Example[] | File | undefined = file;
  const run = (): Promise<void> =>
    job.run(
      '',
      async () => {
        data ??= typedExamples();
        await train(data, steps, reports);
      },
      undefined,
      run,
    );
  return run();
}

export function setUpTrain(): void {
  onSubmit('trainer', () => start());
  onPick('open-examples', { accept: '.jsonl,.json,.txt' }, ([file]) => start(file));
  field('uses-adapter').addEventListener('change', () =>
    chatModel()
      .setLora(field('uses-adapter').checked ? adapter : null)
      .catch((thrown) => job.fail(thrown)),
  );
  onClick('forget-runs', () => job.run('Deleting the checkpoints…', removeCheckpoints));
  chatSlot.onChange(async () => {
    await job.reset();
    offer([]);
    drawCurve([]);
  });
}
