//! Chooses among variants that trade places between GPUs, by a short measurement that is cached for each adapter.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::Gpu;
use super::probe::{PROBE_BYTES, Probe};
use crate::error::Result;
use crate::kernels::{Shape, Shapes};
use crate::passes::Hardware;
use crate::source::{Cache, digest};

/// A product of each class is a square of this side.
const WIDTHS: [usize; 2] = [1536, 4096];

/// What may replace the default of each class.
const RIVALS: [[Shape; 2]; 2] = [
    [Shape { rows: 2, units: 1 }, Shape { rows: 4, units: 2 }],
    [Shape { rows: 4, units: 2 }, Shape { rows: 8, units: 2 }],
];

/// A smaller gain may be noise.
const MARGIN: f64 = 0.97;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub shapes: Shapes,
    #[serde(flatten)]
    pub hardware: Hardware,
    pub measured: bool,
}

/// One way to compute a probe.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub shape: Shape,
    pub norms_in_products: bool,
}

impl Tuning {
    /// `seconds` times a variant on a product of a width.
    async fn choose(mut seconds: impl AsyncFnMut(usize, Variant) -> Result<f64>) -> Result<Self> {
        let Shapes { small, large } = Shapes::default();
        let mut best = [small, large].map(|shape| Variant { shape, norms_in_products: false });
        for ((best, width), rivals) in best.iter_mut().zip(WIDTHS).zip(RIVALS) {
            let mut least = seconds(width, *best).await?;
            for shape in rivals.map(Some).into_iter().chain([None]) {
                let rival = Variant { shape: shape.unwrap_or(best.shape), norms_in_products: shape.is_none() };
                let own = seconds(width, rival).await?;
                if own < least * MARGIN {
                    (*best, least) = (rival, own);
                }
            }
        }
        // Each result is trusted up to about four times the weights of its probe.
        let hardware = match best.map(|variant| variant.norms_in_products) {
            [false, false] => Hardware::default(),
            [true, false] => Hardware { norm_from_width: 0, norm_up_to_weights: 8 << 20 },
            [small, true] => Hardware { norm_from_width: if small { 0 } else { 2048 }, norm_up_to_weights: 64 << 20 },
        };
        Ok(Self { shapes: Shapes { small: best[0].shape, large: best[1].shape }, hardware, measured: true })
    }

    /// A file could hold shapes that no kernel has.
    fn is_possible(&self) -> bool {
        let ([small, large], default) = (RIVALS, Shapes::default());
        let is_among = |shape, default, rivals: [Shape; 2]| shape == default || rivals.contains(&shape);
        is_among(self.shapes.small, default.small, small) && is_among(self.shapes.large, default.large, large)
    }
}

impl Gpu {
    /// Takes what was measured earlier. Tells whether there is nothing left to measure.
    pub async fn recall_tuning(&self, cache: &Cache) -> bool {
        let Some(path) = self.tuning_path() else { return true };
        let stored = cache.get(&path).await.and_then(|json| serde_json::from_slice(&json).ok());
        stored.filter(Tuning::is_possible).map(|tuning| self.tuning.set(tuning)).is_some()
    }

    pub async fn tune(self: &Rc<Self>, cache: &Cache) {
        if !self.recall_tuning(cache).await && self.memory_limit.get() >= PROBE_BYTES {
            let mut probe = Probe::new(self.clone());
            self.tune_by(cache, async |width, variant| probe.seconds(width, variant).await).await;
        }
    }

    /// Where the measurement fails, the defaults stay.
    async fn tune_by(&self, cache: &Cache, seconds: impl AsyncFnMut(usize, Variant) -> Result<f64>) {
        let Ok(tuning) = Tuning::choose(seconds).await else { return };
        self.tuning.set(tuning);
        if let Some((path, json)) = self.tuning_path().zip(serde_json::to_vec(&tuning).ok()) {
            cache.put_if_possible(&path, &json).await;
        }
    }

    fn tuning_path(&self) -> Option<String> {
        Some(format!("tuning/{}", digest(&format!("{} {}", env!("CARGO_PKG_VERSION"), self.identity.as_ref()?))))
    }
}

#[cfg(test)]
mod tests;
