//! lanecast's Rust API in `python -m bench.vectors`. `engines.py` says what it reads and prints.

use std::error::Error;
use std::fs::File;
use std::io::{BufReader, Read};
use std::time::Instant;

use lanecast::Backend;
use lanecast::vectors::{Entry, IndexOptions, VectorIndex};
use serde_json::{Value, json};

const DIMENSIONS: usize = 384;
const BATCH: usize = 1000;

fn vectors(path: &Value) -> Result<impl Iterator<Item = Vec<f32>>, Box<dyn Error>> {
    let mut file = BufReader::new(File::open(path.as_str().ok_or("a path is missing")?)?);
    Ok(std::iter::from_fn(move || {
        let mut vector = vec![0.0; DIMENSIONS];
        file.read_exact(bytemuck::cast_slice_mut(&mut vector)).ok().map(|()| vector)
    }))
}

/// Linux alone tells. The program's own code is left out.
fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"))?;
    Some(1024 * kilobytes.trim().parse::<u64>().ok()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let job: Value = serde_json::from_str(&std::env::args().nth(1).ok_or("the job is missing")?)?;
    let folder = job["folder"].as_str().ok_or("the folder is missing")?;
    let storage = serde_json::from_value(job["storage"].clone())?;
    let options = IndexOptions { dimensions: Some(DIMENSIONS), storage, metric: None, backend: Backend::Cpu };
    let queries: Vec<_> = vectors(&job["queries"])?.collect();
    let before = resident_bytes();

    let start = Instant::now();
    let mut index = VectorIndex::open(folder, &options)?;
    let mut ids = 0u64..;
    for copy in 0..job["copies"].as_u64().ok_or("the copies are missing")? {
        let entries = vectors(&job["vectors"])?.zip(&mut ids).map(|(mut vector, id)| {
            vector.rotate_left(copy as usize);
            Entry { id: id.to_string(), vector, metadata: None }
        });
        let mut entries = entries.peekable();
        while entries.peek().is_some() {
            index.add(&entries.by_ref().take(BATCH).collect::<Vec<_>>())?;
        }
    }
    let adding = start.elapsed().as_secs_f64();
    drop(index);
    let start = Instant::now();
    let mut index = VectorIndex::open(folder, &options)?;
    let opening = start.elapsed().as_secs_f64();
    index.search(&queries[0], 10, None)?;
    let bytes = resident_bytes().zip(before).map(|(after, before)| after - before);
    println!("{}", json!({ "adding": adding, "opening": opening, "bytes": bytes }));

    for line in std::io::stdin().lines() {
        let mut answers = Vec::new();
        for query in serde_json::from_str::<Vec<usize>>(&line?)? {
            let start = Instant::now();
            let hits = index.search(&queries[query], 10, None)?;
            let seconds = start.elapsed().as_secs_f64();
            let rows = hits.iter().map(|hit| hit.id.parse()).collect::<Result<Vec<usize>, _>>()?;
            answers.push(json!([seconds, rows]));
        }
        println!("{}", json!(answers));
    }
    Ok(())
}
