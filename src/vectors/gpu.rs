//! Copies of a table's pages on the GPU, each shard of them the weight of a graph with one matmul.
//!
//! A weight cannot be changed, so a page that has changed is multiplied on the CPU until its shard is copied again.

use std::any::Any;
use std::ops::Range;
use std::rc::{Rc, Weak};

use async_trait::async_trait;
use futures::future::{FutureExt, LocalBoxFuture};
use lanecast_base::{Result, error, parts};
use lanecast_io::weight::{Computation, Weight};
use lanecast_ir::session::{Place, Session, Step, TensorMap};
use lanecast_ir::{Bindings, DType, Graph, dims};

use crate::kernel::ROWS;
use crate::table::{Page, Table};

/// A smaller index takes the CPU about as long as a GPU takes to return any result to a page.
const LEAST_BYTES: u64 = 64 << 20;

/// Within what any GPU can bind, and little enough that copying one holds a search up only briefly.
const SHARD_BYTES: usize = 32 << 20;

/// Copying a page takes about as long as this many searches of it. So a shard is copied once the CPU has spent that
/// time on it, which never costs more than twice the best choice.
const COPY_COST: usize = 32;

#[async_trait(?Send)]
pub trait Gpu {
    /// Whether the caller has asked for it. If not, it is used only where it pays, and given up if it fails.
    fn is_required(&self) -> bool;

    async fn load(&mut self, graph: Graph) -> Result<Box<dyn Session>>;
}

#[derive(Default)]
struct Shard {
    session: Option<Box<dyn Session>>,
    pages: Vec<Weak<Page>>,
    /// The pages that the CPU has multiplied in its place.
    missed: usize,
    /// With the last query.
    products: Vec<f32>,
}

impl Shard {
    fn has(&self, index: usize) -> bool {
        self.pages.get(index).is_some_and(|page| page.strong_count() > 0)
    }
}

pub struct Mirror {
    gpu: Option<Box<dyn Gpu>>,
    shards: Vec<Shard>,
    pub least_bytes: u64,
    pub pages_per_shard: usize,
}

impl Mirror {
    pub fn new(gpu: Option<Box<dyn Gpu>>, table: &Table) -> Self {
        let pages_per_shard = (SHARD_BYTES / (ROWS * table.settings.row_bytes())).clamp(1, 1024);
        Self { gpu, shards: Vec::new(), least_bytes: LEAST_BYTES, pages_per_shard }
    }

    /// Of a page that has not changed since it was copied, with the query that `multiply` was given last.
    pub fn products(&self, page: usize) -> Option<&[f32]> {
        let index = page % self.pages_per_shard;
        let shard = self.shards.get(page / self.pages_per_shard).filter(|shard| shard.has(index))?;
        shard.products.get(index * ROWS..(index + 1) * ROWS)
    }

    pub async fn multiply(&mut self, table: &Table, query: &[f32]) -> Result<()> {
        let Some(is_required) = self.gpu.as_ref().map(|gpu| gpu.is_required()) else { return Ok(()) };
        if !is_required && table.count() as u64 * (table.settings.row_bytes() as u64) < self.least_bytes {
            self.shards.clear();
            return Ok(());
        }
        let Err(error) = self.copy_and_run(table, query, is_required).await else { return Ok(()) };
        self.shards.clear();
        if is_required {
            return Err(error);
        }
        self.gpu = None;
        Ok(())
    }

    async fn copy_and_run(&mut self, table: &Table, query: &[f32], is_required: bool) -> Result<()> {
        let Some(gpu) = &mut self.gpu else { return Ok(()) };
        self.shards.resize_with(table.pages.len().div_ceil(self.pages_per_shard), Shard::default);
        let mut has_copied = false;
        for (shard, pages) in self.shards.iter_mut().zip(table.pages.chunks(self.pages_per_shard)) {
            shard.missed += (0..pages.len()).filter(|&index| !shard.has(index)).count();
            let is_due = shard.missed > COPY_COST * pages.len() && !has_copied;
            if is_due || (is_required && shard.session.is_none()) {
                *shard = Shard { pages: pages.iter().map(Rc::downgrade).collect(), ..Shard::default() };
                shard.session = Some(parts::gpu(async || gpu.load(graph(table, &shard.pages)?).await).await?);
                has_copied = true;
            }
        }
        let inputs = TensorMap::new().with("query", query);
        for session in self.shards.iter_mut().filter_map(|shard| shard.session.as_mut()) {
            session.submit(Step { at: Bindings::default(), inputs: &inputs, outputs: &[Place::Host] }).await?;
        }
        for shard in &mut self.shards {
            let Some(session) = &mut shard.session else { continue };
            let outputs = session.receive().await?.ok_or_else(|| error!(Internal, "a search gave no result"))?;
            shard.products = outputs[0].values();
        }
        Ok(())
    }
}

fn graph(table: &Table, pages: &[Weak<Page>]) -> Result<Graph> {
    let cols = table.settings.cols();
    let weight = Weight::computed(pages.len() * ROWS, cols, table.settings.encoding(), Rows(pages.to_vec()));
    let mut graph = Graph::default();
    let query = graph.input("query", DType::F32, dims![1, cols])?;
    let products = graph.project(query, weight)?;
    graph.output("products", products);
    Ok(graph)
}

/// Gives the rows of some pages while they stream to the GPU.
struct Rows(Vec<Weak<Page>>);

impl Computation for Rows {
    fn sources(&self) -> Vec<&Weight> {
        Vec::new()
    }

    fn read(&self, rows: Range<usize>) -> LocalBoxFuture<'_, Result<Vec<u8>>> {
        let read = async move {
            let mut bytes = Vec::new();
            for row in rows {
                let page = self.0[row / ROWS].upgrade().ok_or_else(|| error!(Internal, "a page has changed"))?;
                bytes.extend(page.packed.read(row % ROWS));
            }
            Ok(bytes)
        };
        read.boxed_local()
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref::<Self>().is_some_and(|other| std::ptr::eq(self, other))
    }
}
