//! Finds the best rows for a query.
//!
//! A kernel's product, with the most that its rounding can have cost, is a ceiling for a row's score. Only a row whose
//! ceiling reaches the best so far is filtered and scored exactly, which is about `k * ln(rows / k)` of them.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use lanecast_base::Result;
use serde::Serialize;

use crate::Metric;
use crate::filter::Filter;
use crate::gpu::Mirror;
use crate::kernel::{Multiplier, ROWS};
use crate::table::Table;
use crate::vector::{Factors, length};

/// What rounding a query of length 1 to 16 bits can move it by, at most: half a step in each of a block's 32 numbers.
const ROUNDING: f64 = 1e-4;

#[derive(Debug, PartialEq, Serialize)]
pub struct Match {
    pub id: String,
    pub score: f64,
    /// JSON, or empty.
    pub metadata: String,
}

pub struct Query<'a> {
    vector: &'a [f32],
    length: f64,
    metric: Metric,
    /// Of a kernel's product with codes of length 1.
    largest_error: f64,
    /// Of length 1, with a number for each column.
    pub direction: Vec<f32>,
}

impl<'a> Query<'a> {
    pub fn new(table: &Table, vector: &'a [f32]) -> Result<Self> {
        let settings = table.settings;
        settings.check_vector(vector)?;
        let length = length(vector);
        let divisor = length.max(f64::MIN_POSITIVE);
        let mut direction: Vec<f32> = vector.iter().map(|&value| (f64::from(value) / divisor) as f32).collect();
        direction.resize(settings.cols(), 0.0);
        let largest_error = ROUNDING + settings.cols() as f64 * f64::from(f32::EPSILON);
        Ok(Self { vector, length, metric: settings.metric, largest_error, direction })
    }

    /// No less than `merit` gives.
    fn ceiling(&self, product: f32, factors: Factors) -> f64 {
        let [scale, length] = [factors.scale, factors.length].map(f64::from);
        let most = f64::from(product) + self.largest_error * length;
        match self.metric {
            Metric::Cosine => most / length,
            Metric::Dot => most * scale * self.length,
            Metric::Euclidean => {
                // The stored length is rounded too.
                let squares = ((scale * length).powi(2) + self.length.powi(2)) * (1.0 - 1e-6);
                2.0 * most * scale * self.length - squares
            }
        }
    }

    /// The score, or minus the square of a distance, so that the highest is always best.
    fn merit(&self, scale: f32, codes: &[f32]) -> f64 {
        let scale = f64::from(scale);
        let pairs = self.vector.iter().zip(codes).map(|(&own, &code)| (f64::from(own), f64::from(code)));
        let dot = || pairs.clone().fold(0.0, |sum, (own, code)| sum + own * code);
        match self.metric {
            Metric::Cosine => (dot() / (self.length * length(codes))).clamp(-1.0, 1.0),
            Metric::Dot => dot() * scale,
            Metric::Euclidean => -pairs.map(|(own, code)| (own - scale * code).powi(2)).sum::<f64>(),
        }
    }

    fn score(&self, merit: f64) -> f64 {
        if self.metric == Metric::Euclidean { (-merit).sqrt() } else { merit }
    }
}

/// The better of two is the lesser, and equal merits go by their ids.
#[derive(PartialEq)]
struct Candidate<'a> {
    merit: f64,
    id: &'a str,
    metadata: &'a str,
}

impl Eq for Candidate<'_> {}

impl Ord for Candidate<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.merit.total_cmp(&self.merit).then(self.id.cmp(other.id))
    }
}

impl PartialOrd for Candidate<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// `mirror` has multiplied the query with the pages that are on the GPU.
pub fn search(table: &Table, mirror: &Mirror, query: &Query, k: usize, filter: &Filter) -> Result<Vec<Match>> {
    let mut multiplier = Multiplier::new(table.settings, table.isa, &query.direction)?;
    let mut best = BinaryHeap::new();
    let mut floor = f64::NEG_INFINITY;
    for (index, page) in table.pages.iter().enumerate() {
        let products = match mirror.products(index) {
            Some(products) => products,
            None => multiplier.multiply(&page.packed, page.factors.len())?,
        };
        for (row, (&product, &factors)) in products.iter().zip(&page.factors).enumerate() {
            if query.ceiling(product, factors) < floor {
                continue;
            }
            let (id, metadata) = table.labels.get(index * ROWS + row);
            if !filter.accepts(metadata) {
                continue;
            }
            let merit = query.merit(factors.scale, &table.settings.decode(&page.packed.read(row)));
            best.push(Candidate { merit, id, metadata });
            if best.len() > k {
                best.pop();
                floor = best.peek().map_or(f64::INFINITY, |worst| worst.merit);
            }
        }
    }
    let found = |it: Candidate| Match { id: it.id.into(), score: query.score(it.merit), metadata: it.metadata.into() };
    Ok(best.into_sorted_vec().into_iter().map(found).collect())
}
