//! Opens files on a server, and decides whether what the cache has of them is current.

mod file;
mod origin;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::cache::{self, Cache};
use super::http::{Request, retrying};
use super::{File, Host, Http};
use crate::error::{Code, Result, error};
use file::RemoteFile;
use origin::Origin;

/// With the chunks fetched ahead, this bounds a load's memory, which in wasm never shrinks again.
const CHUNKS_KEPT: usize = 3;

type Chunk = Rc<Vec<u8>>;

/// What the files of one load share.
pub struct Client {
    pub http: Rc<dyn Http>,
    pub cache: Cache,
    /// The chunks read last, by cache path, newest first.
    recent: RefCell<VecDeque<(String, Chunk)>>,
}

/// One version of one file.
#[derive(Clone, Serialize, Deserialize)]
struct About {
    url: String,
    /// A digest of whatever the server changes when the file changes.
    version: String,
    /// `None` records that there was no such file, so that a load can go on without it offline.
    size: Option<u64>,
}

#[derive(Default)]
struct Probe {
    version: String,
    /// Only a hint: some servers give the compressed length.
    length: Option<u64>,
}

impl Client {
    pub fn new(host: &Host) -> Rc<Self> {
        let cache = Cache::new(host.store.clone(), host.reporter.clone());
        Rc::new(Self { http: host.http.clone(), cache, recent: RefCell::default() })
    }

    /// Opens the file at `request`. One that is `immutable` is not checked against the server once cached.
    pub async fn open(self: &Rc<Self>, request: Request, immutable: bool) -> Result<Rc<dyn File>> {
        let (folder, url) = (cache::folder_of(&request.url), request.public_url());
        let cached: Option<About> = self.cache.about(&folder).await;
        let open = async {
            let probe = if immutable { Probe::default() } else { self.revalidate(&request, cached.as_ref()).await? };
            let size = cached.as_ref().filter(|about| about.version == probe.version).and_then(|about| about.size);
            let origin = Origin::new(self.clone(), request, probe.version.clone(), size);
            if size.is_none() {
                self.cache.remove(&folder).await;
                let size = Some(origin.discover(probe.length).await?);
                self.cache.set_about(&folder, &About { url: url.clone(), version: probe.version, size }).await;
            }
            Ok::<Rc<dyn File>, crate::Error>(Rc::new(RemoteFile::new(origin)))
        };
        let opened = open.await;
        // A refusal may pass, as when a token is missing, so absence is recorded only where nothing is cached.
        if opened.as_ref().is_err_and(|error| error.code == Code::NotFound)
            && self.cache.about::<About>(&folder).await.is_none()
        {
            self.cache.set_about(&folder, &About { url, version: String::new(), size: None }).await;
        }
        opened
    }

    /// With no answer from the server, what was true last time still holds.
    async fn revalidate(&self, request: &Request, cached: Option<&About>) -> Result<Probe> {
        let Some(about) = cached else { return retrying(&*self.http, async || self.probe(request).await).await };
        match (self.probe(request).await, about.size) {
            (Err(error), None) if error.code == Code::Network => {
                Err(error!(NotFound, "{} was not found last time, and now {}", about.url, error.message))
            }
            (Err(error), length) if error.code == Code::Network => Ok(Probe { version: about.version.clone(), length }),
            (answer, _) => answer,
        }
    }

    async fn probe(&self, request: &Request) -> Result<Probe> {
        let mut response = self.http.send(&Request { head: true, ..request.clone() }).await?;
        let mut length = response.content_length();
        if !matches!(response.status, 200 | 404 | 410) {
            // Signed addresses and simple servers refuse HEAD.
            response = self.http.send(&Request { range: Some(0..1), ..request.clone() }).await?;
            length = if response.status == 200 { response.content_length() } else { response.content_range().1 };
        }
        if !matches!(response.status, 200 | 206 | 416) {
            return Err(response.refusal(request));
        }
        Ok(Probe { version: cache::digest(&format!("{} {}", response.validator(), length.unwrap_or(0))), length })
    }

    fn remember(&self, path: String, chunk: Chunk) {
        let mut recent = self.recent.borrow_mut();
        recent.retain(|(other, _)| *other != path);
        recent.truncate(CHUNKS_KEPT - 1);
        recent.push_front((path, chunk));
    }

    fn recall(&self, path: &str) -> Option<Chunk> {
        self.recent.borrow().iter().find(|(other, _)| other == path).map(|(_, chunk)| chunk.clone())
    }
}
