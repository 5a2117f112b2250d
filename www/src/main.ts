import { chatWith, setUpChat } from './chat.js';
import { setUpCheck } from './check.js';
import { byId } from './dom.js';
import { showGraph } from './graph.js';
import { setUpListening } from './listening.js';
import { watch } from './meters.js';
import { setUpPicker } from './picker.js';
import { setUpSearch } from './search.js';
import { setUpSpeaking } from './speaking.js';
import { measureOn, setUpSpeed } from './speed.js';
import { showStorage } from './storage.js';
import { setUpTabs } from './tabs.js';

setUpChat();
setUpSearch();
setUpListening();
setUpSpeaking();
setUpSpeed();
setUpCheck();
showGraph(undefined);
setUpTabs((panel) => panel === 'storage' && showStorage());
setUpPicker(async (model) => {
  chatWith(model);
  measureOn(model);
  byId('meters').hidden = !model;
  if (model) void watch(model);
  if (!byId('storage').hidden) void showStorage();
  showGraph((await model?.inspect().catch(() => undefined))?.optimized);
});
