import { setUpTabs } from './ui/tabs.js';
import { setUpChat } from './views/chat.js';
import { setUpCheck } from './views/check.js';
import { setUpDocuments } from './views/documents.js';
import { setUpDrops } from './views/drops.js';
import { setUpGraph } from './views/graph.js';
import { setUpHeader } from './views/header.js';
import { setUpListen } from './views/listen.js';
import { setUpModel } from './views/model.js';
import { setUpSearch } from './views/search.js';
import { setUpSpeak } from './views/speak.js';
import { setUpSpeed } from './views/speed.js';
import { setUpStorage } from './views/storage.js';
import { setUpTrain } from './views/train.js';

setUpHeader();
setUpModel();
setUpChat();
setUpDocuments();
setUpSearch();
setUpListen();
setUpSpeak();
setUpTrain();
setUpSpeed();
setUpCheck();
setUpGraph();
setUpStorage();
setUpDrops();
setUpTabs('model');

// A private window or an insecure page may have none. The page then needs the network.
navigator.serviceWorker?.register('offline.js').catch(() => {});
