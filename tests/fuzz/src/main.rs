//! Gives any bytes to the reader that they look like, and decodes the weights that it finds.

#![no_main]

use std::rc::Rc;

use lanecast_base::{Code, Reporter, Result};
use lanecast_io::encoding::Conversion;
use lanecast_io::format::{self, Content, npy};
use lanecast_io::source::{Bytes, File, Folder, Location};

/// Every name leads to the same file, so shards and external data are there too.
struct Everywhere(Rc<dyn File>);

#[async_trait::async_trait(?Send)]
impl Folder for Everywhere {
    fn name(&self) -> &str {
        "the input"
    }

    async fn open(&self, _path: &str) -> Result<Option<Rc<dyn File>>> {
        Ok(Some(self.0.clone()))
    }

    async fn list(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

async fn read(data: &[u8]) -> Result<()> {
    let file = Rc::new(Bytes { name: "the input".into(), data: data.into() });
    let location = Location::new(Rc::new(Everywhere(file)), Some("a-00001-of-00002.gguf".into()));
    let tensors = match format::open(&location, |_| true, &Reporter::new(|_| {})).await?.content {
        Content::Onnx(header) => return header.open_tensors(&location).await.map(drop),
        Content::Gguf(gguf) => gguf.tensors,
        Content::Safetensors(tensors) => tensors,
    };
    for weight in tensors.into_values().filter_map(|tensor| tensor.weight.ok()) {
        weight.encoding.repack(&weight.read(weight.rows - 1..weight.rows).await?, weight.cols);
        weight.convert(Conversion::F32).read(0..1).await?;
    }
    Ok(())
}

/// With the right checksum after the header and each block, which the fuzzer would never guess.
fn resealed(data: &[u8]) -> Vec<u8> {
    let mut data = data.to_vec();
    let mut checksum = crc32fast::Hasher::new();
    let mut part = 0..20;
    while part.end + 4 <= data.len() {
        checksum.update(&data[part.clone()]);
        data[part.end..][..4].copy_from_slice(&checksum.clone().finalize().to_le_bytes());
        let start = part.end + 4;
        let length = data[start..].first_chunk().map_or(0, |&bytes| u32::from_le_bytes(bytes));
        part = start..start + 4 + length as usize;
    }
    data
}

fn read_snapshot(data: Vec<u8>) -> Result<()> {
    pollster::block_on(lanecast_vectors::check_snapshot(Rc::new(Bytes { name: "the input".into(), data })))
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if data.starts_with(b"\x93NUMPY") {
        _ = npy::read(data, &[("b1", ()), ("f2", ()), ("f4", ()), ("i8", ())]);
    } else if data.starts_with(b"LANE") {
        let [as_given, sealed] = [data.into(), resealed(data)].map(read_snapshot);
        assert!(as_given.is_err() || sealed.is_ok());
    } else if let Err(error) = pollster::block_on(read(data)) {
        assert_ne!(error.code, Code::Internal, "{error}");
    }
});
