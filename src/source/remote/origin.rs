//! Gets the chunks of one file, from the cache or else from the server, checking every reply.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use super::{Chunk, Client};
use crate::error::{Result, bail, ensure, error};
use crate::source::cache::{self, CHUNK};
use crate::source::http::{Request, Response, retrying};

pub struct Origin {
    pub client: Rc<Client>,
    request: Request,
    pub name: String,
    pub folder: String,
    version: String,
    size: OnceCell<u64>,
    validator: OnceCell<String>,
    /// Chunks of a whole-file reply that the store refused, and that cannot be asked for by range.
    uncached: RefCell<HashMap<u64, Chunk>>,
}

impl Origin {
    pub fn new(client: Rc<Client>, request: Request, version: String, size: Option<u64>) -> Self {
        let (name, folder) = (request.public_url(), cache::folder_of(&request.url));
        let (validator, uncached) = Default::default();
        let size = size.map(OnceCell::from).unwrap_or_default();
        Self { client, request, name, folder, version, size, validator, uncached }
    }

    /// Known once the file is open.
    pub fn size(&self) -> Option<u64> {
        self.size.get().copied()
    }

    pub fn path(&self, index: u64) -> String {
        format!("{}/{}-{index}", self.folder, self.version)
    }

    /// Learns the size by fetching the first chunk.
    pub async fn discover(&self, length_hint: Option<u64>) -> Result<u64> {
        self.client.remember(self.path(0), self.download(0, length_hint).await?);
        Ok(self.size().unwrap_or(0))
    }

    pub async fn chunk(self: Rc<Self>, index: u64) -> Result<Chunk> {
        if let Some(chunk) = self.uncached.borrow().get(&index) {
            return Ok(chunk.clone());
        }
        match self.client.cache.get(&self.path(index)).await {
            Some(data) if data.len() as u64 == self.range(index).end - index * CHUNK => Ok(Rc::new(data)),
            _ => self.download(index, None).await,
        }
    }

    fn range(&self, index: u64) -> Range<u64> {
        index * CHUNK..((index + 1) * CHUNK).min(self.size().unwrap_or(u64::MAX))
    }

    async fn download(&self, index: u64, length_hint: Option<u64>) -> Result<Chunk> {
        let send =
            async || self.client.http.send(&Request { range: Some(self.range(index)), ..self.request.clone() }).await;
        retrying(&*self.client.http, async || {
            let mut response = send().await?;
            if response.status == 416 && self.size().is_none() {
                // This server refuses a range that runs past the end.
                if let Some(size) = response.content_range().1.or(length_hint) {
                    self.settle(&self.size, size)?;
                }
                if self.size() == Some(0) {
                    return Ok(Chunk::default());
                }
                response = send().await?;
            }
            match response.status {
                206 => self.accept_part(response, index, length_hint).await,
                200 => self.accept_whole(response, index).await,
                _ => Err(response.refusal(&self.request)),
            }
        })
        .await
    }

    async fn accept_part(&self, mut response: Response, index: u64, length_hint: Option<u64>) -> Result<Chunk> {
        let (name, start) = (&self.name, index * CHUNK);
        let (first, size) = response.content_range();
        ensure!(first.is_none_or(|first| first == start), Network, "{name} sent another range than was asked for");
        self.settle(&self.validator, response.validator().into())?;

        let data = response.body.read(CHUNK as usize).await?;
        self.refuse_page(index, &data)?;
        let short = Some(data.len() as u64).filter(|&length| length < CHUNK);
        let Some(size) = size.or(self.size()).or(short).or(length_hint) else {
            bail!(Network, "{name} does not tell its size; expose its Content-Range header to this origin");
        };
        self.settle(&self.size, size)?;
        let (got, wanted) = (data.len() as u64, self.range(index).end - start);
        ensure!(got == wanted, Network, "{name} sent {got} bytes where {wanted} were asked for");
        self.client.cache.put(&self.path(index), &data).await;
        Ok(Rc::new(data))
    }

    /// The server ignores ranges: take the whole file now, so that it is downloaded only once.
    async fn accept_whole(&self, mut response: Response, wanted: u64) -> Result<Chunk> {
        let (mut size, mut found) = (0, Chunk::default());
        for index in 0.. {
            let chunk = Rc::new(response.body.read(CHUNK as usize).await?);
            self.refuse_page(index, &chunk)?;
            size += chunk.len() as u64;
            if !chunk.is_empty() && !self.client.cache.put(&self.path(index), &chunk).await {
                self.uncached.borrow_mut().insert(index, chunk.clone());
            }
            if index == wanted {
                found = chunk.clone();
            }
            if (chunk.len() as u64) < CHUNK {
                break;
            }
        }
        self.settle(&self.size, size)?;
        Ok(found)
    }

    /// Records a fact about the file, which every later reply must repeat.
    fn settle<T: PartialEq + Clone>(&self, fact: &OnceCell<T>, seen: T) -> Result<()> {
        let unchanged = *fact.get_or_init(|| seen.clone()) == seen;
        ensure!(unchanged, Network, "{} changed while it was loading; load it again", self.name);
        Ok(())
    }

    /// Development servers answer for a missing file with their front page.
    fn refuse_page(&self, index: u64, data: &[u8]) -> Result<()> {
        match index == 0 && is_html(data) {
            true => Err(error!(NotFound, "{} is an HTML page, not the file", self.name)),
            false => Ok(()),
        }
    }
}

fn is_html(data: &[u8]) -> bool {
    let starts = |tag: &str| {
        data.trim_ascii_start().get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag.as_bytes()))
    };
    starts("<!doctype html") || starts("<html")
}
