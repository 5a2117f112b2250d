//! Gets a run ready. Whatever can refuse it does so before the weights are fetched.

use std::rc::Rc;

use lanecast_backend::Device;
use lanecast_base::{Error, Result, bail, ensure, error};
use lanecast_io::source::Store;
use lanecast_ir::Bindings;
use lanecast_models::adapter::Adapter;
use lanecast_models::{Linears, Role};
use lanecast_passes::Hardware;
use lanecast_text::Text;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::checkpoints::State;
use super::data::{Batches, Random, START_STREAM};
use super::{Checkpoints, Dataset, TrainOptions, Trainer, graph};
use crate::task::engine::switches::Switches;
use crate::task::lora::{Lora, with_linears};
use crate::task::options::check_range;
use crate::task::{LoadOptions, OpenModel, Placement, engine};

const DEFAULT_RANK: usize = 8;
const DEFAULT_CONTEXT: usize = 2048;
const MAX_CONTEXT: usize = 1 << 15;
const DEFAULT_PASSES: usize = 3;
const LEAST_DEFAULT_STEPS: usize = 60;

/// A weight that a backward pass reads too must stay as it is, and not be stored again in a joined one.
const JOINING_PASSES: [&str; 2] = ["gate-up", "qkv"];

impl OpenModel {
    /// `read` makes the examples, for a model with that context. Training starts from the model's adapter, if it has one.
    pub async fn trainer(
        self,
        read: &dyn Fn(&Text, usize) -> Result<Dataset>,
        (loading, options): (&LoadOptions, TrainOptions),
        checkpoints: Checkpoints,
        store: Rc<dyn Store>,
    ) -> Result<Trainer> {
        loading.check().and(options.check())?;
        check_range("the context of training", loading.context, 2..=MAX_CONTEXT)?;
        self.expect(Role::Generator)?;
        let Self { text, lora, file, location, reporter, .. } = self;
        let context = loading.context.unwrap_or(DEFAULT_CONTEXT);
        let disable_pass = [&loading.disable_pass[..], &JOINING_PASSES.map(String::from)].concat();
        let loading = &LoadOptions { context: Some(context), disable_pass, ..loading.clone() };
        let (decoder, linears) = with_linears(&file, &location, loading).await?;
        drop(file);

        let Dataset { examples, digest } = read(&text, context.min(decoder.context))?;
        drop(text);
        let logits_width = decoder.graph.ty(decoder.logits).width().unwrap_or(0);
        let vocabulary = logits_width.min(engine::vocabulary(&decoder));
        let mut bounds = Bindings::default();
        for example in &examples {
            if let Some(token) = example.tokens.iter().find(|&&token| token as usize >= vocabulary) {
                bail!(
                    TokenOutOfRange,
                    "line {} has token id {token}, and the model has {vocabulary} tokens",
                    example.line
                );
            }
            bounds
                .free
                .iter_mut()
                .zip(example.sizes(logits_width).free)
                .for_each(|(most, own)| *most = own.max(*most).max(2));
        }
        let batches = Batches::new(examples, options.held_out, options.batch_size, options.seed)?;
        let passes = (DEFAULT_PASSES * batches.examples.len()).div_ceil(batches.size);
        let steps = options.steps.unwrap_or(passes.max(LEAST_DEFAULT_STEPS));

        let rank = options.rank.unwrap_or(DEFAULT_RANK);
        let (adapter, start, files) = match lora {
            Some(source) => {
                ensure!(options.rank.is_none(), InvalidArgument, "a rank cannot go with an adapter to start from");
                let lora = Lora::read(source, &linears).await?;
                let digest = lora.digest();
                (lora.adapter, Some(digest), Some(lora.files))
            }
            None => {
                // Each has its two moments and its gradient beside it.
                let widths = linears.all.iter().filter(|it| it.is_usual).map(|it| (it.inputs() + it.outputs()) as u64);
                check_room(16 * rank as u64 * widths.sum::<u64>())?;
                let mut random = Random::new(options.seed, START_STREAM);
                (Adapter::new(&linears, rank, || random.uniform()), None, None)
            }
        };
        ensure!(!adapter.updates.is_empty(), UnsupportedArchitecture, "the model has no layer that can be trained");
        // These words are stored, so they do not follow the names in the code.
        let checkpoints = checkpoints.of_run(json!({
            "model": sample_of(&linears).await?,
            "quantize": loading.quantize.name(),
            "data": digest,
            "context": context,
            "lora": start,
            "rank": rank,
            "seed": options.seed,
            "held_out": batches.held_out.len(),
            "batch_size": batches.size,
            "steps": steps,
            "learning_rate": options.learning_rate as f32,
        }));
        let moments = [(); 2].map(|()| vec![0.0; adapter.values.len()]);
        let mut state = State { step: 0, adapter, moments };
        let is_resumed = options.resume && checkpoints.restore(&mut state, &reporter).await?;

        let mut graph = loading.optimize(graph::build(&decoder, &state.adapter, bounds)?, Hardware::default())?.graph;
        graph.may_round = loading.kv_cache.storage().is_coarse();
        let mut device = loading.open_device(&[&graph], store, &reporter).await?;
        if let Device::Cpu(_) = device {
            check_room(graph.loaded_bytes() + graph.peak_bytes(bounds) + 12 * state.adapter.values.len() as u64)?;
        }
        let placement = Placement::of(&device);
        let session = device.load(graph, bounds, &reporter).await?;
        for location in [&location].into_iter().chain(files.as_ref().map(|files| &files.location)) {
            location.keep().await?;
        }
        let saved = is_resumed.then_some(state.step);
        Ok(Trainer {
            session,
            is_current: false,
            state,
            batches,
            checkpoints,
            saved,
            steps,
            options,
            logits_width,
            switches: Switches::load(&decoder.switches).await?,
            placement,
        })
    }
}

/// Tells models apart by a few rows of weights, which unlike a file's date stay the same in a copy.
async fn sample_of(linears: &Linears) -> Result<String> {
    let mut hasher = Sha256::new();
    let usual: Vec<_> = linears.all.iter().filter(|linear| linear.is_usual).collect();
    for linear in usual.first().into_iter().chain(usual.last()) {
        hasher.update(linear.parts[0].read(0..linear.parts[0].rows.min(16)).await?);
    }
    Ok(hex::encode(&hasher.finalize()[..12]))
}

/// Asks the system for that much memory, and gives it back.
fn check_room(bytes: u64) -> Result<()> {
    let most = isize::MAX as u64 / 2;
    let mut pieces = Vec::new();
    for first in (0..bytes).step_by(most as usize) {
        let mut piece = Vec::<u8>::new();
        piece.try_reserve_exact((bytes - first).min(most) as usize).map_err(|_| shortage(bytes))?;
        pieces.push(std::hint::black_box(piece));
    }
    Ok(())
}

fn shortage(bytes: u64) -> Error {
    error!(
        OutOfMemory,
        "training needs {bytes} bytes of memory, and there is less; try a shorter context or a lower rank"
    )
}
