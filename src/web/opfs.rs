//! The weight cache in the origin private file system, under `lanecast/`.

use async_trait::async_trait;
use js_sys::Uint8Array;
use wasm_bindgen::prelude::*;
use web_sys::{
    Blob, FileSystemDirectoryHandle, FileSystemFileHandle, FileSystemGetDirectoryOptions, FileSystemGetFileOptions,
    FileSystemRemoveOptions, FileSystemWritableFileStream,
};

use super::files::read_blob;
use super::{describe, settled};
use crate::error::{Result, error};
use crate::source::Store;

#[wasm_bindgen]
extern "C" {
    /// The same in a window and in a worker. It throws where there is no OPFS.
    #[wasm_bindgen(catch, js_namespace = ["navigator", "storage"], js_name = getDirectory)]
    fn storage_root() -> Result<js_sys::Promise, JsValue>;
}

pub struct Opfs;

#[async_trait(?Send)]
impl Store for Opfs {
    async fn get(&self, path: &str) -> Option<Vec<u8>> {
        let (folder, name) = parent(path, false).await.ok()?;
        let file: FileSystemFileHandle = settled(folder.get_file_handle(name)).await.ok()?;
        read_blob(&settled::<Blob>(file.get_file()).await.ok()?).await.ok()
    }

    async fn put(&self, path: &str, parts: &[&[u8]]) -> Result<()> {
        let failed = |thrown| error!(Io, "the browser's storage refused it: {}", describe(&thrown));
        let (folder, name) = parent(path, true).await.map_err(failed)?;
        let written = write(&folder, name, parts).await;
        if written.is_err() {
            _ = settled::<JsValue>(folder.remove_entry(name)).await;
        }
        written.map_err(failed)
    }

    async fn remove(&self, path: &str) {
        if let Ok((folder, name)) = parent(path, false).await {
            let options = FileSystemRemoveOptions::new();
            options.set_recursive(true);
            _ = settled::<JsValue>(folder.remove_entry_with_options(name, &options)).await;
        }
    }
}

/// The folder that holds `path`, and its last segment.
async fn parent(path: &str, create: bool) -> Result<(FileSystemDirectoryHandle, &str), JsValue> {
    let options = FileSystemGetDirectoryOptions::new();
    options.set_create(create);
    let (mut folder, mut name): (FileSystemDirectoryHandle, _) = (settled(storage_root()?).await?, "lanecast");
    for segment in path.split('/') {
        folder = settled(folder.get_directory_handle_with_options(name, &options)).await?;
        name = segment;
    }
    Ok((folder, name))
}

/// A writable stream shows its content only once it is closed.
async fn write(folder: &FileSystemDirectoryHandle, name: &str, parts: &[&[u8]]) -> Result<(), JsValue> {
    let options = FileSystemGetFileOptions::new();
    options.set_create(true);
    let file: FileSystemFileHandle = settled(folder.get_file_handle_with_options(name, &options)).await?;
    if !js_sys::Reflect::has(&file, &"createWritable".into())? {
        return Err(js_sys::Error::new("this browser cannot write files").into());
    }
    let stream: FileSystemWritableFileStream = settled(file.create_writable()).await?;
    for part in parts {
        // A copy, since a view of wasm memory is lost when that grows.
        settled::<JsValue>(stream.write_with_js_u8_array(&Uint8Array::from(*part))?).await?;
    }
    settled::<JsValue>(stream.close()).await.map(drop)
}
