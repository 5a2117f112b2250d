//! An index beside a map that is searched by brute force. tests/test_vectors.py has the formats and the platforms.

mod gpu;
mod memory;
mod search;
mod snapshots;
mod writers;

use std::collections::BTreeMap;

use fastrand::Rng;
use memory::MemoryLog;
use pollster::block_on;

use crate::{Index, Item, Items, Metric, Settings, Storage, Wanted};

const STORAGES: [Storage; 3] = [Storage::F32, Storage::Q8, Storage::Q4];
const METRICS: [Metric; 3] = [Metric::Cosine, Metric::Dot, Metric::Euclidean];

/// The vector and the metadata of each id.
#[derive(Clone, Default)]
struct Entries(BTreeMap<String, (Vec<f32>, String)>);

impl Entries {
    fn of(vectors: impl IntoIterator<Item = Vec<f32>>) -> Self {
        Self(vectors.into_iter().enumerate().map(|(at, vector)| (at.to_string(), (vector, String::new()))).collect())
    }

    /// With ids below `ids`, and metadata of many lengths.
    fn random(rng: &mut Rng, count: usize, ids: usize, dimensions: usize) -> Self {
        let entry = |_| {
            let metadata = if rng.bool() { String::new() } else { format!("{:?}", "é".repeat(rng.usize(..9))) };
            (rng.usize(..ids).to_string(), (vector(rng, dimensions), metadata))
        };
        Self((0..count).map(entry).collect())
    }
}

impl Items for Vec<(String, (Vec<f32>, String))> {
    fn count(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize) -> Item {
        let (id, (vector, metadata)) = self[index].clone();
        Item { id, vector, metadata }
    }
}

fn items(entries: &Entries) -> impl Items + use<> {
    Vec::from_iter(entries.0.clone())
}

fn vector(rng: &mut Rng, dimensions: usize) -> Vec<f32> {
    (0..dimensions).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

fn wanted(dimensions: usize, storage: Storage, metric: Metric) -> Wanted {
    Wanted { dimensions: Some(dimensions), storage: Some(storage), metric: Some(metric) }
}

fn open(log: &MemoryLog, wanted: Wanted) -> Index {
    block_on(Index::open(Box::new(log.clone()), wanted, None)).unwrap()
}

fn exported(index: &mut Index) -> Vec<u8> {
    let mut bytes = Vec::new();
    block_on(index.export(&mut bytes)).unwrap();
    bytes
}

/// By the definition of each metric, on the vector as its storage has rounded it.
fn score(settings: Settings, query: &[f32], vector: &[f32]) -> f64 {
    let stored: Vec<f64> = match settings.storage {
        Storage::F32 => vector.iter().map(|&value| value.into()).collect(),
        _ => {
            let (scale, codes) = settings.encode(vector).unwrap();
            // It would only break ties between equal codes, by its rounding.
            let scale = if settings.metric == Metric::Cosine { 1.0 } else { scale };
            settings.decode(&codes).iter().map(|&code| f64::from(code) * f64::from(scale)).collect()
        }
    };
    let query: Vec<f64> = query.iter().map(|&value| value.into()).collect();
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    match settings.metric {
        Metric::Cosine => dot(&query, &stored) / dot(&query, &query).sqrt() / dot(&stored, &stored).sqrt(),
        Metric::Dot => dot(&query, &stored),
        Metric::Euclidean => query.iter().zip(&stored).map(|(a, b)| (a - b) * (a - b)).sum::<f64>().sqrt(),
    }
}

#[track_caller]
fn assert_finds(index: &mut Index, entries: &Entries, query: &[f32], k: usize) {
    let settings = index.settings();
    let mut want: Vec<_> = entries.0.iter().map(|(id, it)| (score(settings, query, &it.0), id, &it.1)).collect();
    let sign = if settings.metric == Metric::Euclidean { 1.0 } else { -1.0 };
    want.sort_by(|a, b| (sign * a.0).partial_cmp(&(sign * b.0)).unwrap());
    want.truncate(k);
    let got = block_on(index.search(query, k, None)).unwrap();
    assert_eq!(index.count(), entries.0.len());
    assert_eq!(got.len(), want.len());
    for (got, (score, id, metadata)) in got.iter().zip(want) {
        assert_eq!((&got.id, &got.metadata), (id, metadata), "{settings}");
        assert!((got.score - score).abs() <= 1e-12 * score.abs().max(1e-3), "{settings}: {got:?}, not {score}");
    }
}
