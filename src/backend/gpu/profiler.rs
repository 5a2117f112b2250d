//! Times each dispatch on the GPU, and measures the bandwidth to hold those times against.

use std::collections::BTreeMap;
use std::rc::Rc;

use lanecast_base::{Result, error, sort};
use serde::Serialize;
use web_time::Instant;

use super::Gpu;
use super::readback::Readback;
use crate::Place;

const QUERIES_IN_A_SET: u32 = wgpu::QUERY_SET_MAX_QUERIES;

/// What a kernel did in one run or step.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KernelProfile {
    pub kernel: String,
    pub dispatches: f64,
    /// Of its smallest dispatch.
    pub workgroups: u32,
    pub gpu_seconds: f64,
    pub bytes: f64,
    pub bandwidth_share: f64,
}

/// While a device has one, each dispatch gets a pass of its own, between two timestamps.
#[derive(Default)]
pub struct Profiler {
    sets: Vec<wgpu::QuerySet>,
    /// For each pass its kernel and, unless it goes on with a dispatch that was cut, its workgroups and bytes.
    passes: Vec<(String, Option<(u32, u64)>)>,
}

impl Profiler {
    pub(super) fn pass<'a>(
        &mut self,
        device: &wgpu::Device,
        encoder: &'a mut wgpu::CommandEncoder,
        kernel: &str,
        whole: Option<(u32, u64)>,
    ) -> wgpu::ComputePass<'a> {
        let first = 2 * self.passes.len() as u32 % QUERIES_IN_A_SET;
        if first == 0 {
            let ty = wgpu::QueryType::Timestamp;
            let count = QUERIES_IN_A_SET;
            self.sets.push(device.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty, count }));
        }
        self.passes.push((kernel.into(), whole));
        let timestamp_writes = self.sets.last().map(|query_set| wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        });
        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes })
    }

    async fn timestamps(&self, gpu: &Gpu) -> Result<Vec<u64>> {
        let count = 2 * self.passes.len() as u32;
        let mut encoder = gpu.encoder();
        let resolved =
            gpu.buffer(8 * u64::from(count), wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC);
        for (set, first) in self.sets.iter().zip((0..count).step_by(QUERIES_IN_A_SET as usize)) {
            encoder.resolve_query_set(set, 0..QUERIES_IN_A_SET.min(count - first), &resolved, 8 * u64::from(first));
        }
        let mut readback = Readback::default();
        readback.submit(gpu, encoder, [(&resolved, 0..8 * u64::from(count), Place::Host)].into_iter());
        Ok(readback.receive(gpu).await?.iter().flatten().flat_map(|data| data.values()).collect())
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        self.sets.iter().for_each(wgpu::QuerySet::destroy);
    }
}

/// Ends the profiling, also if the work is cancelled.
struct Profiling<'a>(&'a Gpu);

impl Drop for Profiling<'_> {
    fn drop(&mut self) {
        self.0.profiler.take();
    }
}

impl Gpu {
    /// The kernels of `work`, the slowest first, with their figures divided by `steps`.
    pub async fn profile<T>(
        &self,
        steps: usize,
        bandwidth: f64,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Vec<KernelProfile>> {
        let _profiling = Profiling(self);
        self.profiler.replace(Some(Profiler::default()));
        work.await?;
        let profiler = self.profiler.take().unwrap_or_default();
        let timestamps = profiler.timestamps(self).await?;
        let tick = f64::from(self.queue.get_timestamp_period()) * 1e-9;

        let mut kernels = BTreeMap::<_, KernelProfile>::new();
        let share = 1.0 / steps as f64;
        for ((name, whole), ticks) in profiler.passes.iter().zip(timestamps.chunks(2)) {
            let unused = || KernelProfile { kernel: name.clone(), workgroups: u32::MAX, ..KernelProfile::default() };
            let own = kernels.entry(name).or_insert_with(unused);
            own.gpu_seconds += ticks[1].saturating_sub(ticks[0]) as f64 * tick * share;
            if let Some((workgroups, bytes)) = *whole {
                own.dispatches += share;
                own.workgroups = own.workgroups.min(workgroups);
                own.bytes += bytes as f64 * share;
            }
            own.bandwidth_share = if own.gpu_seconds > 0.0 { own.bytes / own.gpu_seconds / bandwidth } else { 0.0 };
        }
        let mut kernels: Vec<_> = kernels.into_values().collect();
        sort::by(&mut kernels, |a, b| b.gpu_seconds.total_cmp(&a.gpu_seconds));
        Ok(kernels)
    }

    /// Refuses the interpreter, and a GPU that cannot time its work.
    pub fn for_profile(gpu: Option<&Rc<Self>>) -> Result<Rc<Self>> {
        gpu.filter(|gpu| gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY)).cloned().ok_or_else(|| {
            error!(InvalidArgument, "a profile needs a GPU with timestamp queries, and baseline limits turn those off")
        })
    }

    /// The bytes read and written in a second by copies between two buffers that no cache holds.
    pub async fn bandwidth(&self) -> Result<f64> {
        const BYTES: u64 = 128 << 20;
        let [a, b] = self.checked(|| [BYTES; 2].map(|bytes| self.storage(bytes))).await?;
        let copy = async |rounds: u32| {
            let start = Instant::now();
            let mut encoder = self.encoder();
            for (from, to) in (0..rounds).flat_map(|_| [(&a, &b), (&b, &a)]) {
                encoder.copy_buffer_to_buffer(from, 0, to, 0, BYTES);
            }
            self.queue.submit([encoder.finish()]);
            self.drain().await.map(|()| start.elapsed().as_secs_f64())
        };
        // The first use also clears them.
        copy(1).await?;
        let mut rounds = 1;
        loop {
            let seconds = copy(rounds).await?;
            if seconds > 0.2 || rounds >= 4096 {
                return Ok(f64::from(rounds) * 4.0 * BYTES as f64 / seconds);
            }
            rounds *= 2;
        }
    }
}
