//! A repository on the Hugging Face Hub, pinned to one commit for the whole load.

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::remote::Client;
use super::retry::{Failure, retrying};
use super::url::{encode_path, encode_segment};
use super::{File, Folder, Host, Http, Location, Request, Response, cache};
use crate::error::{Result, bail, ensure, error};

const LISTING_LIMIT: usize = 16 << 20;

#[derive(Clone)]
pub struct HubOptions {
    pub endpoint: String,
    pub token: Option<String>,
    /// Use only what is cached, and send the Hub no request.
    pub offline: bool,
}

impl Default for HubOptions {
    fn default() -> Self {
        Self { endpoint: "https://huggingface.co".into(), token: None, offline: false }
    }
}

/// `owner/name[@revision][:selector]`
#[derive(Debug, PartialEq)]
pub struct Name<'a> {
    pub repository: &'a str,
    pub revision: &'a str,
    pub selector: Option<&'a str>,
}

impl<'a> Name<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (rest, selector) = text.split_once(':').map_or((text, None), |(rest, selector)| (rest, Some(selector)));
        let (repository, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        // `models/a.gguf` is a path; a repository of such a name is reached by adding `@main`.
        let is_file = [".gguf", ".onnx", ".safetensors", ".json"]
            .iter()
            .any(|ending| text == repository && name.ends_with(ending));
        let valid = is_word(owner) && is_word(name) && !revision.is_empty() && selector != Some("") && !is_file;
        valid.then_some(Self { repository, revision, selector })
    }
}

#[derive(Serialize, Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
    /// Our own addition, for the list of what is cached.
    model: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Sibling {
    rfilename: String,
}

pub async fn locate(name: Name<'_>, host: &Host) -> Result<Location> {
    let (Name { repository, revision, selector }, endpoint) = (name, host.hub.endpoint.trim_end_matches('/'));
    let http = if host.hub.offline { Rc::new(Offline) } else { host.http.clone() };
    let client = Client::new(Host { http, ..host.clone() }, repository.into(), true);
    let url = format!("{endpoint}/api/models/{repository}/revision/{}", encode_segment(revision));
    let request = Request { url, head: false, range: None, token: host.hub.token.clone() };
    let is_plain = |token: &String| token.bytes().all(|byte| byte.is_ascii_graphic());
    // Otherwise a browser would quote it in its error.
    ensure!(request.token.iter().all(is_plain), InvalidArgument, "the token has a space or a character outside ASCII");
    let listing = pin(&client, &request, revision).await.map_err(|error| error.within(repository))?;
    let base = format!("{endpoint}/{repository}/resolve/{}", encode_segment(&listing.sha));
    let paths = listing.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
    let folder = Repository { client, base, token: request.token, paths };
    Ok(Location::new(Rc::new(folder), selector.map(String::from)))
}

async fn pin(client: &Client, request: &Request, revision: &str) -> Result<Listing> {
    let (folder, host) = (cache::folder_of(&request.url), &client.host);
    let listing = match client.cache.about::<Listing>(&folder).await {
        Some(cached) if host.hub.offline || cached.sha == revision => return Ok(cached),
        Some(cached) => match list(client, request).await {
            Ok(listing) if listing.sha == cached.sha => return Ok(cached),
            Ok(listing) => listing,
            Err(Failure { error, .. }) => {
                host.reporter.note(format!("using the cached commit {}: {}", cached.sha, error.message));
                return Ok(cached);
            }
        },
        None => retrying(host, async || list(client, request).await).await?,
    };
    client.cache.set_about(&folder, &listing).await;
    Ok(listing)
}

async fn list(client: &Client, request: &Request) -> Result<Listing, Failure> {
    let (mut response, mut json) = (client.host.http.send(request).await?, Vec::new());
    match response.status {
        200 => response.body.fill(&mut json, LISTING_LIMIT).await?,
        404 if response.header("x-error-code").is_none() => {
            return Err(error!(NotFound, "there is no such file, folder, Hub repository or revision").into());
        }
        _ => return Err(Failure::refusal(request, &response)),
    }
    let listing = serde_json::from_slice(&json)
        .map_err(|cause| error!(Network, "{} is not a listing of a repository: {cause}", request.public_url()))?;
    Ok(Listing { model: Some(client.model.clone()), ..listing })
}

struct Offline;

#[async_trait(?Send)]
impl Http for Offline {
    async fn send(&self, request: &Request) -> Result<Response> {
        bail!(NotFound, "{} is not wholly in the cache, and the Hub is set to offline", request.public_url())
    }

    async fn sleep(&self, _duration: Duration) {}
}

struct Repository {
    client: Rc<Client>,
    base: String,
    token: Option<String>,
    paths: Vec<String>,
}

#[async_trait(?Send)]
impl Folder for Repository {
    fn name(&self) -> &str {
        &self.client.model
    }

    async fn open(&self, path: &str) -> Result<Option<Rc<dyn File>>> {
        if !self.paths.iter().any(|listed| listed == path) {
            return Ok(None);
        }
        let url = format!("{}/{}", self.base, encode_path(path));
        self.client.open(Request { url, head: false, range: None, token: self.token.clone() }).await.map(Some)
    }

    async fn list(&self) -> Result<Vec<String>> {
        Ok(self.paths.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::Name;

    #[test]
    fn names_are_told_from_paths() {
        let name = |repository, revision, selector| Some(Name { repository, revision, selector });
        assert_eq!(Name::parse("a/b-1.5B"), name("a/b-1.5B", "main", None));
        assert_eq!(Name::parse("a/b@refs/pr/1:onnx/m.onnx"), name("a/b", "refs/pr/1", Some("onnx/m.onnx")));
        assert_eq!(Name::parse("a/b:Q4_K_M"), name("a/b", "main", Some("Q4_K_M")));
        assert_eq!(Name::parse("a/b.gguf@main"), name("a/b.gguf", "main", None));
        for path in ["b", "./b", "../b", "/a/b", "a/b/c", "a/", "a/b.gguf", "a/b@", "a/b:", "https://a/b", "a b/c"] {
            assert_eq!(Name::parse(path), None, "{path}");
        }
    }
}
