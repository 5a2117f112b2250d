//! Lends a vector index the GPU.

use std::rc::Rc;

use async_trait::async_trait;
use lanecast_backend::{Backend, Device, Session};
use lanecast_base::{Reporter, Result, parts};
use lanecast_io::source::Store;
use lanecast_ir::Graph;
use lanecast_vectors::Gpu;

/// Nothing is opened until the index has use for it. `store` keeps what the GPU has passed of its self-test.
pub fn gpu_for_index(backend: Backend, store: Rc<dyn Store>) -> Option<Box<dyn Gpu>> {
    (backend != Backend::Cpu).then(|| Box::new(IndexGpu { backend, store, device: None }) as _)
}

struct IndexGpu {
    backend: Backend,
    store: Rc<dyn Store>,
    device: Option<Device>,
}

#[async_trait(?Send)]
impl Gpu for IndexGpu {
    fn is_required(&self) -> bool {
        self.backend != Backend::Auto
    }

    async fn load(&mut self, graph: Graph) -> Result<Box<dyn Session>> {
        parts::gpu(async || {
            let silent = Reporter::new(|_| {});
            let device = match self.device.take() {
                Some(device) if device.gpu().is_some_and(|gpu| gpu.healthy().is_ok()) => device,
                _ => Device::open(self.backend, false, None, &[&graph], self.store.clone(), &silent).await?,
            };
            self.device.insert(device).load_on_gpu(&graph, &silent).await
        })
        .await
    }
}
