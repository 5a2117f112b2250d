//! A repository on the Hugging Face Hub, pinned to one commit for the whole load.

use std::rc::Rc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::http::retrying;
use super::remote::Client;
use super::url::{encode_path, encode_segment};
use super::{File, Folder, Host, Location, Request, cache};
use crate::error::{Result, bail, ensure, error};

const LISTING_LIMIT: usize = 16 << 20;

#[derive(Clone)]
pub struct HubOptions {
    pub endpoint: String,
    pub token: Option<String>,
    /// Take the cached commit without asking the Hub for a newer one.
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
    repository: &'a str,
    revision: &'a str,
    selector: Option<&'a str>,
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
}

#[derive(Serialize, Deserialize)]
struct Sibling {
    rfilename: String,
}

pub async fn locate(name: Name<'_>, host: &Host) -> Result<Location> {
    let Name { repository, revision, selector } = name;
    let (client, endpoint) = (Client::new(host), host.hub.endpoint.trim_end_matches('/'));
    let url = format!("{endpoint}/api/models/{repository}/revision/{}", encode_segment(revision));
    let request = Request { url, head: false, range: None, token: host.hub.token.clone() };
    let listing = pin(&client, &request, revision, host).await.map_err(|error| error.within(repository))?;
    let base = format!("{endpoint}/{repository}/resolve/{}", encode_segment(&listing.sha));
    let paths = listing.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
    let folder = Repository { client, name: repository.into(), base, token: request.token, paths };
    Ok(Location::new(Rc::new(folder), selector.map(String::from)))
}

async fn pin(client: &Client, request: &Request, revision: &str, host: &Host) -> Result<Listing> {
    let folder = cache::folder_of(&request.url);
    let listing = match client.cache.about::<Listing>(&folder).await {
        Some(cached) if host.hub.offline || cached.sha == revision => return Ok(cached),
        Some(cached) => match list(client, request).await {
            Ok(listing) => listing,
            Err(error) => {
                host.reporter.note(format!("using the cached commit {}: {}", cached.sha, error.message));
                return Ok(cached);
            }
        },
        None if host.hub.offline => bail!(NotFound, "it is not in the cache, and the Hub is set to offline"),
        None => retrying(&*client.http, async || list(client, request).await).await?,
    };
    client.cache.set_about(&folder, &listing).await;
    Ok(listing)
}

async fn list(client: &Client, request: &Request) -> Result<Listing> {
    let mut response = client.http.send(request).await?;
    ensure!(response.status != 404, NotFound, "there is no such file, folder, Hub repository or revision");
    if response.status != 200 {
        return Err(response.refusal(request));
    }
    serde_json::from_slice(&response.body.read(LISTING_LIMIT).await?)
        .map_err(|cause| error!(Network, "{} is not a listing of a repository: {cause}", request.public_url()))
}

struct Repository {
    client: Rc<Client>,
    name: String,
    base: String,
    token: Option<String>,
    paths: Vec<String>,
}

#[async_trait(?Send)]
impl Folder for Repository {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, path: &str) -> Result<Option<Rc<dyn File>>> {
        if !self.paths.iter().any(|listed| listed == path) {
            return Ok(None);
        }
        let url = format!("{}/{}", self.base, encode_path(path));
        self.client.open(Request { url, head: false, range: None, token: self.token.clone() }, true).await.map(Some)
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
