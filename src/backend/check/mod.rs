//! Holds a GPU's kernels to the interpreter's answers, and reports on each.

mod case;
pub mod decoder;
pub mod loops;
mod table;
#[cfg(test)]
mod tests;
mod weights;

use std::fmt;
use std::rc::Rc;

pub use case::Case;
use lanecast_base::{Reporter, Result, ensure, parts};
use serde::Serialize;

use super::gpu::adapters;
use super::{AdapterInfo, Backend, Gpu, Level};

/// It changes with any shader, and with the code that chooses and runs them. See `build.rs`.
pub const BUILD: &str = env!("LANECAST_KERNELS");

#[derive(Serialize)]
pub struct DeviceCheck {
    pub version: &'static str,
    pub build: &'static str,
    #[serde(flatten)]
    pub device: AdapterInfo,
    /// Empty in a browser.
    pub driver: String,
    pub features: Vec<&'static str>,
    /// What the kernels were chosen by.
    pub capabilities: String,
    pub checks: Vec<CheckOutcome>,
    pub passed: bool,
}

#[derive(Serialize)]
pub struct CheckOutcome {
    pub name: String,
    pub passed: bool,
    /// Infinite if there was no result, or one that is not finite.
    pub error: f32,
    pub tolerance: f32,
    /// Why there was no result.
    pub problem: Option<String>,
}

/// Runs the checks whose names contain `only`, with all the features of the device unless `baseline`. A software
/// adapter counts as a GPU.
pub async fn check_device(
    backend: Backend,
    baseline: bool,
    only: &str,
    reporter: &Reporter,
    mut on_outcome: impl FnMut(&CheckOutcome),
) -> Result<DeviceCheck> {
    ensure!(backend != Backend::Cpu, InvalidArgument, "the check holds a GPU to the CPU, so the backend cannot be cpu");
    let mut cases = parts::more_decoders(async || Ok(table::all())).await?;
    cases.retain(|case| case.name.to_ascii_lowercase().contains(&only.to_ascii_lowercase()));
    ensure!(!cases.is_empty(), InvalidArgument, "no check has {only:?} in its name");
    let backend = adapters::resolve(backend, reporter);
    let open = async || Gpu::open(backend, Level::best(baseline), false).await.map(Rc::new);
    let mut gpu = open().await?;
    let mut report = DeviceCheck::of(&gpu);
    for case in cases {
        let outcome = CheckOutcome::of(case, &gpu).await;
        on_outcome(&outcome);
        // A device's first fault fails all that follows it.
        if outcome.problem.is_some() {
            gpu = open().await.unwrap_or(gpu);
        }
        report.passed &= outcome.passed;
        report.checks.push(outcome);
    }
    Ok(report)
}

impl CheckOutcome {
    async fn of(case: Case, gpu: &Rc<Gpu>) -> Self {
        let (error, problem) = match case.error(gpu).await {
            Ok(error) => (error, None),
            Err(failure) => (f32::INFINITY, Some(failure.to_string())),
        };
        Self { name: case.name, passed: error <= case.tolerance, error, tolerance: case.tolerance, problem }
    }
}

impl DeviceCheck {
    fn of(gpu: &Gpu) -> Self {
        let wgpu::AdapterInfo { driver, driver_info, .. } = gpu.device.adapter_info();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            build: BUILD,
            device: gpu.info.clone(),
            driver: format!("{driver} {driver_info}").trim().into(),
            features: gpu.device.features().iter_names().map(|(name, _)| name).collect(),
            capabilities: format!("{:?}", gpu.capabilities),
            checks: Vec::new(),
            passed: true,
        }
    }
}

impl fmt::Display for CheckOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, error, tolerance, .. } = self;
        write!(f, "{:6} {error:>7.1e} {tolerance:>6.0e}  {name}", if self.passed { "ok" } else { "FAILED" })?;
        self.problem.iter().try_for_each(|problem| write!(f, ": {problem}"))
    }
}

/// The failures come last, where a reader of a terminal sees them.
impl fmt::Display for DeviceCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, build, device, driver, capabilities, checks, .. } = self;
        writeln!(f, "lanecast {version}, build {build}")?;
        writeln!(f, "adapter: {device}\ndriver: {driver}\nfeatures: {}", self.features.join(", "))?;
        writeln!(f, "{capabilities}\n\n         error  bound")?;
        let (passed, failed): (Vec<_>, Vec<_>) = checks.iter().partition(|check| check.passed);
        passed.iter().chain(&failed).try_for_each(|check| writeln!(f, "{check}"))?;
        writeln!(f, "\n{} of {} checks passed", passed.len(), checks.len())
    }
}
