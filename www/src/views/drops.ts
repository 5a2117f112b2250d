// Gives a dropped file to the view that can use it.

import { byId } from '../ui/dom.js';
import { Refusal } from '../ui/errors.js';
import { Job } from '../ui/job.js';
import { isShown, show } from '../ui/tabs.js';
import { isImage, offerImages } from './attachments.js';
import { addDocuments } from './documents.js';
import { hearFile } from './listen.js';
import { openChatModel } from './model.js';

const job = new Job('drop-job');

const isModel = (file: File): boolean => /\.(gguf|safetensors|onnx)$/i.test(file.name);
const isSound = (file: File): boolean => /^(audio|video)\//.test(file.type);

function take(files: File[]): void {
  const sound = files.find(isSound);
  job.dismiss();
  if (files.some(isModel)) void openChatModel(files);
  else if (isShown('documents')) void addDocuments(files);
  else if (sound) {
    show('listen');
    void hearFile(sound);
  } else if (files.every(isImage)) {
    show('chat');
    offerImages(files);
  } else {
    const name = files.find((file) => !isImage(file))?.name;
    job.fail(new Refusal(`${name} is no model, image or sound.`, 'To ask about a text, drop it under Documents.'));
  }
}

export function setUpDrops(): void {
  // Anywhere in the page, since the browser would otherwise leave it for the file.
  for (const type of ['dragover', 'dragleave', 'drop'] as const) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes('Files')) return;
      event.preventDefault();
      byId('views').classList.toggle('over', type === 'dragover');
      if (type === 'drop' && event.dataTransfer.files.length > 0) take([...event.dataTransfer.files]);
    });
  }
}
