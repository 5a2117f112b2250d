//! A model in files that the visitor picked.

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use js_sys::{Array, Uint8Array};
use lanecast_base::{Result, error};
use lanecast_io::source::{File, Folder, Location};
use wasm_bindgen::prelude::*;
use web_sys::Blob;

use super::{describe, settled};

/// One blob is the model, whatever its name. Among several, the model is told by its name.
pub fn locate(list: &JsValue) -> Result<Location> {
    let picked = |item: JsValue| {
        let name = item.dyn_ref::<web_sys::File>().map_or("blob".into(), web_sys::File::name);
        let blob = item
            .dyn_into()
            .map_err(|_| error!(InvalidArgument, "a model is a name, a URL, a Blob or a list of files"))?;
        Ok(Rc::new(BlobFile { name, blob }))
    };
    let files: Vec<_> = Array::from(list).into_iter().map(picked).collect::<Result<_>>()?;
    let only = if let [only] = &files[..] { Some(only.name.clone()) } else { None };
    Ok(Location::new(Rc::new(Selection(files)), only))
}

async fn read_blob(blob: &Blob) -> Result<Vec<u8>, JsValue> {
    Ok(Uint8Array::new(&settled::<JsValue>(blob.array_buffer()).await?).to_vec())
}

struct Selection(Vec<Rc<BlobFile>>);

#[async_trait(?Send)]
impl Folder for Selection {
    fn name(&self) -> &str {
        "the given files"
    }

    async fn open(&self, path: &str) -> Result<Option<Rc<dyn File>>> {
        Ok(self.0.iter().find(|file| file.name == path).map(|file| file.clone() as Rc<dyn File>))
    }

    async fn list(&self) -> Result<Vec<String>> {
        Ok(self.0.iter().map(|file| file.name.clone()).collect())
    }
}

pub struct BlobFile {
    pub name: String,
    pub blob: Blob,
}

#[async_trait(?Send)]
impl File for BlobFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.blob.size() as u64
    }

    /// As a URL, which is what the cache's names are in a page.
    fn model(&self) -> String {
        "blob:files".into()
    }

    async fn read_within(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let read = async { read_blob(&self.blob.slice_with_f64_and_f64(range.start as f64, range.end as f64)?).await };
        read.await.map_err(|thrown| error!(Io, "{} cannot be read: {}", self.name, describe(&thrown)))
    }
}
