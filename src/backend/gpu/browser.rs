//! What a browser's WebGPU needs, or offers, beyond wgpu's calls.

use futures::future::{FutureExt, Shared};
use js_sys::Promise;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use super::pipelines::{Pipeline, Shader, Unlinked};
use crate::error::{Result, error};

// The path is that of pkg-template/src/webgpu.ts, from where the module's own script lies.
#[wasm_bindgen(raw_module = "../webgpu.js")]
extern "C" {
    #[wasm_bindgen(js_name = withListedLimits)]
    fn with_listed_limits(request: &mut dyn FnMut());

    #[wasm_bindgen(js_name = compileAsync)]
    fn compile_async(device: &JsValue, create: &mut dyn FnMut()) -> Promise;

    #[wasm_bindgen(js_name = adoptPipeline)]
    fn adopt_pipeline(device: &JsValue, pipeline: &JsValue, create: &mut dyn FnMut());

    fn identify(device: &JsValue) -> String;

    #[wasm_bindgen(js_name = startNudging)]
    fn start_nudging(device: &JsValue) -> u32;
}

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_name = clearInterval)]
    fn clear_interval(timer: u32);
}

fn raw(device: &wgpu::Device) -> JsValue {
    device.as_webgpu().map(JsValue::from).unwrap_or_default()
}

/// What `call` gives when `around` calls it.
fn within<T>(around: impl FnOnce(&mut dyn FnMut()), mut call: impl FnMut() -> T) -> T {
    let mut result = None;
    around(&mut || result = Some(call()));
    result.expect("the script calls back")
}

/// Leaves out the limits that the adapter does not list.
pub async fn request_device(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue), wgpu::RequestDeviceError> {
    within(|mut request| with_listed_limits(&mut request), || adapter.request_device(descriptor)).await
}

pub fn identity(device: &wgpu::Device) -> String {
    identify(&raw(device))
}

/// Has the browser look for finished work, for as long as it lives.
pub struct Nudging(u32);

impl Nudging {
    pub fn start(device: &wgpu::Device) -> Self {
        Self(start_nudging(&raw(device)))
    }
}

impl Drop for Nudging {
    fn drop(&mut self) {
        clear_interval(self.0);
    }
}

/// A shader that the browser is compiling.
pub struct Compilation {
    unlinked: Unlinked,
    /// The pipeline, or a message.
    outcome: Shared<JsFuture>,
}

impl Compilation {
    pub fn start(device: &wgpu::Device, shader: Shader) -> Self {
        let mut outcome = JsValue::UNDEFINED;
        let create = || {
            let unlinked = shader.parse(device);
            unlinked.link(device);
            unlinked
        };
        let unlinked = within(|mut create| outcome = compile_async(&raw(device), &mut create).into(), create);
        Self { unlinked, outcome: JsFuture::from(outcome.unchecked_into::<Promise>()).shared() }
    }

    pub fn is_done(&self) -> bool {
        self.outcome.clone().now_or_never().is_some()
    }

    pub async fn finish(&self, device: &wgpu::Device) -> Result<Pipeline> {
        let outcome = self.outcome.clone().await.unwrap_or_else(|thrown| thrown);
        if let Some(problem) = outcome.as_string() {
            return Err(error!(Gpu, "{problem}"));
        }
        Ok(within(|mut create| adopt_pipeline(&raw(device), &outcome, &mut create), || self.unlinked.link(device)))
    }
}
