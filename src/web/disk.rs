//! A folder on Node's disk. Its files are opened only when they are asked for, since most may be no part of the model.

use std::rc::Rc;

use async_trait::async_trait;
use lanecast_base::{Error, Result, error};
use lanecast_io::source::{File, Folder, Location};
use wasm_bindgen::prelude::*;

use super::files::BlobFile;
use super::message;
use super::node::{Node, node};

#[wasm_bindgen]
extern "C" {
    /// As in `pkg-template/src/engine.ts`.
    pub type DiskFolder;

    #[wasm_bindgen(method, getter)]
    fn root(this: &DiskFolder) -> String;

    #[wasm_bindgen(method, getter)]
    fn selector(this: &DiskFolder) -> Option<String>;
}

pub fn locate(folder: DiskFolder) -> Result<Location> {
    let node = node().ok_or_else(|| error!(InvalidArgument, "only Node reads a folder"))?;
    Ok(Location::new(Rc::new(Disk { root: folder.root(), node }), folder.selector()))
}

struct Disk {
    root: String,
    node: Node,
}

fn failure(thrown: JsValue) -> Error {
    error!(Io, "{}", message(thrown))
}

#[async_trait(?Send)]
impl Folder for Disk {
    fn name(&self) -> &str {
        &self.root
    }

    async fn open(&self, path: &str) -> Result<Option<Rc<dyn File>>> {
        let blob = self.node.open_within(&self.root, path).map_err(failure)?;
        Ok(blob.map(|blob| Rc::new(BlobFile { name: path.into(), blob }) as _))
    }

    async fn list(&self) -> Result<Vec<String>> {
        Ok(self.node.list_folder(&self.root).map_err(failure)?.iter().filter_map(|path| path.as_string()).collect())
    }
}
