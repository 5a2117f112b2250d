//! Adds the lines of standard input to an index in a folder, and prints the three lines in it nearest to a query.
//!
//! `cargo run --release -p lanecast --example vectors -- FOLDER QUERY [MODEL]`

use lanecast::vectors::{Entry, IndexOptions, Storage, VectorIndex};
use lanecast::{EmbeddingModel, LoadOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().ok_or("name the index's folder")?;
    let query = arguments.next().ok_or("give a query")?;
    let name = arguments.next().unwrap_or("sentence-transformers/all-MiniLM-L6-v2".into());

    let mut model = EmbeddingModel::load(name, &LoadOptions::default())?;
    let query = model.embed([query])?.remove(0);
    let options = IndexOptions { dimensions: Some(query.len()), storage: Some(Storage::Q8), ..Default::default() };
    let mut index = VectorIndex::open(folder, &options)?;

    for line in std::io::stdin().lines() {
        let line = line?;
        if line.is_empty() {
            continue;
        }
        let vector = model.embed([&line])?.remove(0);
        index.add(&[Entry { id: line, vector, metadata: None }])?;
    }
    for hit in index.search(&query, 3, None)? {
        println!("{:.4} {}", hit.score, hit.id);
    }
    Ok(())
}
