use std::cell::RefCell;
use std::collections::HashMap;

use async_trait::async_trait;
use pollster::block_on;

use super::*;
use crate::backend::gpu::Level;
use crate::backend::{Backend, Session};
use crate::error::error;
use crate::report::Reporter;
use crate::source::Store;

#[derive(Default)]
struct Entries(RefCell<HashMap<String, Vec<u8>>>);

#[async_trait(?Send)]
impl Store for Entries {
    async fn get(&self, path: &str) -> Option<Vec<u8>> {
        self.0.borrow().get(path).cloned()
    }

    async fn put(&self, path: &str, parts: &[&[u8]]) -> Result<()> {
        self.0.borrow_mut().insert(path.into(), parts.concat());
        Ok(())
    }

    async fn list(&self, _folder: &str) -> Vec<(String, u64)> {
        unreachable!()
    }

    async fn remove(&self, _path: &str) -> Result<()> {
        unreachable!()
    }
}

fn cache() -> (Rc<Entries>, Cache) {
    let entries = Rc::new(Entries::default());
    (entries.clone(), Cache::new(entries, Reporter::new(|_| {})))
}

/// This machine's adapter, passed off as a GPU of that name.
fn posing_as(name: &str) -> Rc<Gpu> {
    let mut gpu = block_on(Gpu::open(Backend::Auto, Level::Full, false)).unwrap();
    gpu.identity = Some(name.into());
    gpu.into()
}

/// A GPU that likes many rows, except that the narrow products gain only 2% by them, and loses by norms in wide ones.
async fn imagined(width: usize, Variant { shape, norms_in_products }: Variant) -> Result<f64> {
    let (per_row, per_norm) = if width < 2048 { (0.01, -0.2) } else { (0.05, 0.1) };
    Ok(1.0 - per_row * f64::from(shape.rows) + per_norm * f64::from(norms_in_products))
}

#[test]
fn a_clear_winner_is_kept_for_its_adapter_alone() {
    let ((entries, cache), gpu) = (cache(), posing_as("one"));
    block_on(gpu.tune_by(&cache, imagined));
    let Tuning { shapes, hardware, measured } = gpu.tuning.get();
    assert_eq!((shapes.small, shapes.large.rows, measured), (Shapes::default().small, 8, true));
    assert_eq!([576, 4096].map(|width| hardware.norm_belongs_in_products(width, width)), [true, false]);

    let again = posing_as("one");
    block_on(again.tune(&cache));
    assert_eq!((again.tuning.get(), again.ledger.peak.get()), (gpu.tuning.get(), 0));
    assert!(!block_on(posing_as("another").recall_tuning(&cache)));

    let path = entries.0.borrow().keys().next().unwrap().clone();
    let odd = Tuning { shapes: Shapes { small: Shape { rows: 3, units: 0 }, ..shapes }, hardware, measured };
    block_on(cache.put(&path, &serde_json::to_vec(&odd).unwrap()));
    assert!(!block_on(posing_as("one").recall_tuning(&cache)));
}

#[test]
fn a_failed_measurement_leaves_the_defaults() {
    let ((entries, cache), gpu) = (cache(), posing_as("one"));
    let before = gpu.tuning.get();
    block_on(gpu.tune_by(&cache, async |_, _| Err(error!(OutOfMemory, "no room"))));
    assert_eq!((gpu.tuning.get(), entries.0.borrow().len()), (before, 0));
}

#[test]
fn only_real_gpus_are_measured_and_not_under_baseline_limits() {
    for level in [Level::Full, Level::Baseline] {
        let ((entries, cache), gpu) = (cache(), Rc::new(block_on(Gpu::open(Backend::Auto, level, false)).unwrap()));
        block_on(gpu.tune(&cache));
        let measures = level == Level::Full && !gpu.info.software;
        assert_eq!(
            [gpu.tuning.get().measured, gpu.ledger.peak.get() > 0, entries.0.borrow().len() == 1],
            [measures; 3]
        );
    }
}

#[test]
fn a_probe_runs_the_variant_that_it_is_given() {
    let gpu = posing_as("one");
    let mut probe = Probe::new(gpu.clone());
    let [apart, fused] = [false, true].map(|norms_in_products| Variant { shape: RIVALS[1][1], norms_in_products });
    let norms = [apart, fused].map(|variant| {
        let replay = block_on(probe.load(64, variant)).unwrap();
        replay.kernels(0).iter().filter(|name| !name.starts_with("matvec") && name.contains("norm")).count()
    });
    assert_eq!(norms, [36, 0]);
    // On a busy machine it may decline, and for no other reason.
    match block_on(probe.seconds(64, fused)) {
        Ok(seconds) => assert!(seconds.is_finite()),
        Err(error) => assert!(error.message.contains("too late"), "{error}"),
    }
    drop(probe);
    assert_eq!(gpu.ledger.live.get(), 0);
}
