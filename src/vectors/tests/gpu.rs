//! When the GPU is used, with the interpreter in its place. `lanecast` tests the real kernels.

use std::cell::Cell;
use std::rc::Rc;

use async_trait::async_trait;
use lanecast_base::{Code, Reporter, Result, ensure};
use lanecast_interpreter::Interpreter;
use lanecast_ir::session::Session;
use lanecast_ir::{Bindings, Graph};

use super::*;
use crate::Gpu;

#[derive(Clone, Default)]
struct StandIn {
    is_required: bool,
    is_full: bool,
    loads: Rc<Cell<usize>>,
}

#[async_trait(?Send)]
impl Gpu for StandIn {
    fn is_required(&self) -> bool {
        self.is_required
    }

    async fn load(&mut self, graph: Graph) -> Result<Box<dyn Session>> {
        self.loads.update(|count| count + 1);
        ensure!(!self.is_full, OutOfMemory, "the GPU is full");
        let silent = Reporter::new(|_| {});
        Ok(Box::new(Interpreter::load(graph, Bindings::default(), &mut Default::default(), &silent).await?))
    }
}

/// Three pages in two shards.
fn filled(gpu: &StandIn, storage: Storage, least_bytes: u64) -> (Index, Entries) {
    let rng = &mut Rng::with_seed(1);
    let entries = Entries::of((0..1100).map(|_| vector(rng, 8)));
    let log = Box::new(MemoryLog::default());
    let mut index =
        block_on(Index::open(log, wanted(8, storage, Metric::Cosine), Some(Box::new(gpu.clone())))).unwrap();
    index.parts().1.pages_per_shard = 2;
    index.parts().1.least_bytes = least_bytes;
    block_on(index.add(&items(&entries))).unwrap();
    (index, entries)
}

fn on_the_mirror(index: &mut Index) -> [bool; 3] {
    [0, 1, 2].map(|page| index.parts().1.products(page).is_some())
}

#[test]
fn a_page_that_has_changed_is_left_to_the_cpu() {
    for storage in STORAGES {
        let gpu = StandIn { is_required: true, ..StandIn::default() };
        let (mut index, mut entries) = filled(&gpu, storage, u64::MAX);
        let query = [1.0; 8];
        assert_finds(&mut index, &entries, &query, 10);
        assert_eq!(on_the_mirror(&mut index), [true; 3]);
        let batch = Entries::of([query.into()]);
        block_on(index.add(&items(&batch))).unwrap();
        entries.0.extend(batch.0);
        assert_finds(&mut index, &entries, &query, 10);
        assert_eq!((on_the_mirror(&mut index), gpu.loads.get()), ([false, true, true], 2));
        block_on(index.remove(vec!["0".into()])).unwrap();
        entries.0.remove("0");
        assert_finds(&mut index, &entries, &query, 10);
        assert_eq!(on_the_mirror(&mut index), [false, true, false]);
    }
}

#[test]
fn auto_copies_only_a_large_index_that_is_searched_often_and_outlives_its_gpu() {
    for (least_bytes, is_full, want) in
        [(1 << 20, false, [0, 0, 0, 0]), (1000, false, [0, 1, 2, 2]), (1000, true, [0, 1, 1, 1])]
    {
        let gpu = StandIn { is_full, ..StandIn::default() };
        let (mut index, entries) = filled(&gpu, Storage::F32, least_bytes);
        let rng = &mut Rng::with_seed(2);
        let loads = [32, 1, 1, 40].map(|searches| {
            (0..searches).for_each(|_| assert_finds(&mut index, &entries, &vector(rng, 8), 3));
            gpu.loads.get()
        });
        assert_eq!((loads, on_the_mirror(&mut index)), (want, [want[3] == 2; 3]));
    }
    let (mut index, _) = filled(&StandIn { is_required: true, is_full: true, ..StandIn::default() }, Storage::Q8, 0);
    assert_eq!(block_on(index.search(&[1.0; 8], 1, None)).unwrap_err().code, Code::OutOfMemory);
}
