//! Opens files on a server, and decides whether what the cache has of them is current.

mod checksum;
mod file;
mod origin;
mod tally;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use checksum::is_sha256;
use file::RemoteFile;
use lanecast_base::{Code, Error, Result, error};
use origin::Origin;
use serde::{Deserialize, Serialize};

use super::cache::{self, Cache};
use super::retry::{RequestFailure, retrying};
use super::{File, Host, HttpRequest, url};

/// With the chunks fetched ahead, this bounds a load's memory, which in wasm never shrinks again.
const CHUNKS_KEPT: usize = 3;

/// The Hub has no SHA-256 of most such files, so it is not asked for one.
const TEXTS: [&str; 3] = [".json", ".jinja", ".md"];

type FileChunk = Rc<Vec<u8>>;

/// What the files of one load share.
pub struct Client {
    pub host: Host,
    pub cache: Cache,
    /// The name that the cache lists them under.
    pub model: String,
    /// Then a file that is cached is not checked against the server.
    is_immutable: bool,
    /// The chunks read last, by cache path, newest first.
    recent: RefCell<VecDeque<(String, FileChunk)>>,
}

/// One version of one file.
#[derive(Clone, Serialize, Deserialize)]
struct FileAbout {
    url: String,
    model: Option<String>,
    /// A digest of whatever the server changes when the file changes.
    version: String,
    /// `None` records that there was no such file, so that a load can go on without it offline.
    size: Option<u64>,
    validator: Option<String>,
    /// What the Hub sent with it.
    tag: Option<String>,
    /// The one that its bytes were found to have.
    sha256: Option<String>,
}

#[derive(Default)]
struct FileProbe {
    version: String,
    /// Only a hint: some servers give the compressed length.
    length: Option<u64>,
}

impl Client {
    pub fn new(host: Host, model: String, is_immutable: bool) -> Rc<Self> {
        let cache = Cache::new(host.store.clone(), host.reporter.clone());
        Rc::new(Self { host, cache, model, is_immutable, recent: RefCell::default() })
    }

    /// `sha256` is what the file should have.
    pub async fn open(self: &Rc<Self>, request: HttpRequest, sha256: Option<String>) -> Result<Rc<dyn File>> {
        let (folder, cached) = self.find(&request.url).await;
        let absence = self.absence(&request);
        let open = async {
            let probe = if self.is_immutable {
                FileProbe::default()
            } else {
                self.revalidate(&request, cached.as_ref()).await?
            };
            let held = cached.as_ref().filter(|about| about.size.is_some());
            let known = held.filter(|about| about.version == probe.version);
            let earlier = held.filter(|_| known.is_none()).map(|about| about.version.clone());
            let origin = Origin::new(self.clone(), request, folder.clone(), probe.version, known, earlier);
            if known.is_none() {
                if self.is_immutable && sha256.is_none() && !TEXTS.iter().any(|ending| origin.name.ends_with(ending)) {
                    origin.ask_for_tag().await;
                }
                origin.discover(probe.length).await?;
            }
            let sha256 = [sha256, origin.tag.get().cloned()].into_iter().flatten().find(|it| is_sha256(it));
            let unchecked = sha256.filter(|sha256| known.and_then(|about| about.sha256.as_ref()) != Some(sha256));
            Ok::<Rc<dyn File>, Error>(Rc::new(RemoteFile::new(origin, unchecked)))
        };
        let opened = open.await;
        // A refusal may pass, as when a token is missing, so absence is recorded only where nothing is cached.
        if opened.as_ref().is_err_and(|error| error.code == Code::NotFound) && cached.is_none() {
            self.cache.set_about(&folder, &absence).await;
        }
        opened
    }

    /// The cache's folder for an address, and what that says.
    async fn find(&self, address: &str) -> (String, Option<FileAbout>) {
        // Release 0.1 kept a signed address under the whole of it.
        let [own, unsigned] = [address, &url::unsigned(address)].map(cache::folder_of);
        match self.cache.about(&own).await {
            None if own != unsigned => (unsigned.clone(), self.cache.about(&unsigned).await),
            about => (own, about),
        }
    }

    fn absence(&self, request: &HttpRequest) -> FileAbout {
        let url = request.public_url();
        let model = Some(self.model.clone());
        FileAbout { url, model, version: String::new(), size: None, validator: None, tag: None, sha256: None }
    }

    /// With no answer from the server, what was true last time still holds.
    async fn revalidate(&self, request: &HttpRequest, cached: Option<&FileAbout>) -> Result<FileProbe> {
        let Some(about) = cached else { return retrying(&self.host, async || self.probe(request).await).await };
        match (self.probe(request).await.map_err(|failure| failure.error), about.size) {
            (Err(error), None) if error.code == Code::Network => {
                Err(error!(NotFound, "{} was not found last time, and now {}", about.url, error.message))
            }
            (Err(error), length) if error.code == Code::Network => {
                Ok(FileProbe { version: about.version.clone(), length })
            }
            (answer, _) => answer,
        }
    }

    async fn probe(&self, request: &HttpRequest) -> Result<FileProbe, RequestFailure> {
        let mut response = self.host.http.send(&HttpRequest { head: true, ..request.clone() }).await?;
        let mut length = response.content_length();
        if !matches!(response.status, 200 | 404 | 410 | 429) {
            // Signed addresses and simple servers refuse HEAD.
            response = self.host.http.send(&HttpRequest { range: Some(0..1), ..request.clone() }).await?;
            length = if response.status == 200 { response.content_length() } else { response.content_range().1 };
        }
        if !matches!(response.status, 200 | 206 | 416) {
            return Err(RequestFailure::refusal(request, &response));
        }
        Ok(FileProbe { version: cache::digest(&format!("{} {}", response.validator(), length.unwrap_or(0))), length })
    }

    fn remember(&self, path: String, chunk: FileChunk) {
        let mut recent = self.recent.borrow_mut();
        recent.retain(|(other, _)| *other != path);
        recent.truncate(CHUNKS_KEPT - 1);
        recent.push_front((path, chunk));
    }

    fn recall(&self, path: &str) -> Option<FileChunk> {
        self.recent.borrow().iter().find(|(other, _)| other == path).map(|(_, chunk)| chunk.clone())
    }
}
