// The service worker. It keeps a copy of the page's own files, for when the network fails. lanecast stores the models.

/** The build adds these at the end of the script. */
declare const BUILD: string;
declare const FILES: string[];

const worker = self as unknown as ServiceWorkerGlobalScope;
const PREFIX = `lanecast-demo ${worker.registration.scope} `;

async function keepFiles(): Promise<void> {
  const cache = await caches.open(PREFIX + BUILD);
  await cache.addAll(FILES.map((file) => new Request(file, { cache: 'no-cache' })));
  await worker.skipWaiting();
}

async function dropOldBuilds(): Promise<void> {
  const names = (await caches.keys()).filter((name) => name.startsWith(PREFIX) && name !== PREFIX + BUILD);
  await Promise.all(names.map((name) => caches.delete(name)));
  await worker.clients.claim();
}

/** The network comes first, so that a visitor never gets an old build while there is a new one. */
async function answer(request: Request, file: string): Promise<Response> {
  try {
    return await fetch(request);
  } catch {
    const copy = await caches.match(file, { cacheName: PREFIX + BUILD, ignoreVary: true });
    // A browser takes no page that a host has redirected, as some do from `index.html` to its folder.
    return copy ? new Response(copy.body, copy) : Response.error();
  }
}

worker.addEventListener('install', (event) => event.waitUntil(keepFiles()));
worker.addEventListener('activate', (event) => event.waitUntil(dropOldBuilds()));
worker.addEventListener('fetch', (event) => {
  const { origin, pathname } = new URL(event.request.url);
  const file = (origin + pathname).replace(worker.registration.scope, './').replace(/\/$/, '/index.html');
  if (FILES.includes(file)) event.respondWith(answer(event.request, file));
});
