//! The export behind `lanecast/train`.

use std::rc::Rc;

use js_sys::{Array, Function, Promise, Uint8Array};
use lanecast::internal::{Checkpoints, Location, Text, TrainOptions, TrainingStep, decode_text, read_examples};
use lanecast_base::{error, parts};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use super::store::WeightCache;
use super::text::LoadRequest;
use super::threads::{sharing_the_thread, unless};
use super::{Throws, parse, reporter, to_js};

/// The first three are as for `load`. `on_report` gets the steps too. It gives each file of the adapter as its name and its bytes.
#[wasm_bindgen]
pub async fn finetune(
    source: JsValue,
    lora: JsValue,
    request: String,
    training: String,
    data: Vec<u8>,
    on_report: Function,
    cancel: Promise,
) -> Throws<Array> {
    let work = async || {
        let (request, loading) = LoadRequest::parse(&request)?;
        let options: TrainOptions = parse(&training)?;
        let lines = decode_text(data).map_err(|problem| error!(InvalidArgument, "the data {problem}"))?;
        // A URL may have a secret in it.
        let name = source.as_string().filter(|name| Location::is_repository(name));
        let prepare = async {
            let opened = request.open(source, lora, &reporter(on_report.clone())).await?;
            let read = |text: &Text, context| read_examples("the data", &lines, text, context);
            let store = Rc::new(WeightCache);
            opened.trainer(&read, (&loading, options), Checkpoints::in_cache(store.clone()), store).await
        };
        let mut trainer = unless(cancel.clone(), prepare).await?;
        let tell = &mut |step: TrainingStep| _ = on_report.call1(&JsValue::NULL, &to_js(&step));
        sharing_the_thread(trainer.placement.gpu.is_none(), trainer.train(JsFuture::from(cancel), tell)).await?;
        let files = trainer.files(name.as_deref().unwrap_or("model")).into_iter();
        Ok(files.map(|(name, bytes)| Array::of2(&name.into(), &Uint8Array::from(&bytes[..]))).collect())
    };
    Ok(parts::training(work).await?)
}
