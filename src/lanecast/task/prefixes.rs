//! `prefill`, and the prefixes that it stores beside the weights, so that a later load reads them and need not compute
//! them.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use lanecast_base::{Code, Reporter, Result, parts};
use lanecast_io::source::prefixes::{PrefixAbout, PrefixStore};
use lanecast_io::source::{Cache, Identity, Store, digest};
use lanecast_ir::Sampling;
use lanecast_text::Prompt;
use serde::Serialize;

use super::engine::{Reply, ReplySettings};
use super::slots::Slot;
use super::{GenerateOptions, KvCache, LoadOptions, Model, Progress};

/// Reading a token's cache is at least this many times faster than computing it.
const READS_PER_TOKEN: usize = 16;

pub struct Prefixes {
    store: PrefixStore,
    identity: Identity,
    /// All else that a cache depends on.
    settings: String,
    /// The digest of the model's adapter.
    pub adapter: Option<String>,
    /// What the folders that have been read are about.
    known: RefCell<Vec<(String, Rc<PrefixAbout>)>>,
    reporter: Reporter,
}

#[derive(Serialize)]
pub struct Prefilled {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub stored: bool,
}

impl Prefixes {
    pub fn new(
        identity: Identity,
        options: &LoadOptions,
        is_on_gpu: bool,
        store: Rc<dyn Store>,
        reporter: Reporter,
    ) -> Self {
        // These words are stored, so they do not follow the names in the code.
        let quantize = options.quantize.name();
        let kv_cache = match options.kv_cache {
            KvCache::F32 => "f32",
            KvCache::F16 => "f16",
            KvCache::BF16 => "bf16",
            KvCache::Q8_0 => "q8_0",
            KvCache::Q4_0 => "q4_0",
        };
        let passes = options.disable_pass.join(",");
        Self {
            store: PrefixStore::new(Cache::new(store, reporter.clone()), &identity.model),
            identity,
            settings: format!("{} {quantize} {kv_cache} {passes}", if is_on_gpu { "gpu" } else { "cpu" }),
            adapter: None,
            known: RefCell::default(),
            reporter,
        }
    }

    /// Gives the slot the stored prefix that has most of the prompt, if that has more than the slot. Returns its folder.
    pub async fn restore(&self, slot: &mut Slot<'_>, prompt: &Prompt) -> Result<Option<String>> {
        let folders = self.store.list().await;
        if folders.is_empty() {
            return Ok(None);
        }
        parts::prefixes(async || self.restore_one_of(folders, slot, prompt).await).await
    }

    async fn restore_one_of(
        &self,
        folders: Vec<String>,
        slot: &mut Slot<'_>,
        prompt: &Prompt,
    ) -> Result<Option<String>> {
        let wanted = self.about(prompt, Vec::new()).await?;
        let cached = slot.conversation().borrow().reusable_for(prompt);
        let flags = slot.switches_at(prompt.tokens.len()).await?;
        let mut best = None;
        let mut most = cached;
        for folder in folders {
            let Some(about) = self.read_about(&folder).await.filter(|about| about.key == wanted.key) else { continue };
            let tokens = about.tokens.len();
            let shared = shared(&about, &wanted).min(prompt.tokens.len() - 1);
            let is_of_use = shared > most && (shared - cached) * READS_PER_TOKEN >= tokens;
            let fits = tokens <= slot.context() && (shared == tokens || slot.can_cut_back());
            if is_of_use && fits && slot.state_sizes(tokens)? == about.sizes && slot.switches_at(tokens).await? == flags
            {
                best = Some((folder, tokens));
                most = shared;
            }
        }
        let Some((folder, tokens)) = best else { return Ok(None) };
        loop {
            let read = async |index| self.store.state(&folder, index).await;
            match slot.write_states(tokens, start_of(prompt, most), &read).await {
                Ok(true) => return Ok(Some(folder)),
                Ok(false) => {
                    self.reporter.warn("a stored prefix is damaged, so it is removed and computed again".into());
                    self.store.remove(&folder).await;
                    return Ok(None);
                }
                Err(error) if error.code != Code::OutOfMemory => return Err(error),
                Err(_) if slot.evict()? => {}
                Err(_) => return Ok(None),
            }
        }
    }

    async fn read_about(&self, folder: &str) -> Option<Rc<PrefixAbout>> {
        let known = self.known.borrow().iter().find(|(own, _)| own == folder).map(|(_, about)| about.clone());
        if known.is_some() {
            return known;
        }
        let about = Rc::new(self.store.about(folder).await?);
        self.known.borrow_mut().push((folder.into(), about.clone()));
        Some(about)
    }

    async fn about(&self, prompt: &Prompt, sizes: Vec<usize>) -> Result<PrefixAbout> {
        let Prompt { tokens, attachments, scope, .. } = prompt;
        let runs = attachments.runs.iter().filter(|run| run.start < tokens.len()).map(|run| {
            let file = hex::encode(attachments.all[run.attachment].digest);
            (run.start, digest(&format!("{file} {} {} {}", run.first, run.grid[0], run.grid[1])))
        });
        let Self { identity, settings, adapter, .. } = self;
        let adapter = adapter.as_deref().unwrap_or_default();
        let key = digest(&format!("{} {settings} {}{adapter}", identity.digest().await?, hex::encode(scope)));
        Ok(PrefixAbout { key, tokens: tokens.clone(), attachments: runs.collect(), sizes })
    }
}

/// How many tokens the two have in common at their start.
fn shared(a: &PrefixAbout, b: &PrefixAbout) -> usize {
    let same_ids = a.tokens.iter().zip(&b.tokens).take_while(|(a, b)| a == b).count();
    let same_runs = a.attachments.iter().zip(&b.attachments).take_while(|(a, b)| a == b).count();
    [a, b].iter().filter_map(|it| it.attachments.get(same_runs)).fold(same_ids, |first, (start, _)| first.min(*start))
}

fn start_of(prompt: &Prompt, tokens: usize) -> Prompt {
    Prompt { tokens: prompt.tokens[..tokens].into(), ..prompt.clone() }
}

impl Model {
    /// Computes the prompt's cache, for later requests that start with it. `progress` counts its tokens. If it cannot be
    /// stored, that is only a warning.
    pub async fn prefill(&self, prompt: &Prompt, stores: bool, progress: Progress<'_>) -> Result<Prefilled> {
        self.check(prompt, &GenerateOptions { temperature: Some(0.0), ..GenerateOptions::default() })?;
        let prefixes = &self.prefixes;
        let prompt_tokens = prompt.tokens.len();
        let mut reported = None;
        let mut compute = async |slot: &mut Slot<'_>, prompt: &Prompt| {
            let mut accept = |_, _: &[f32]| ControlFlow::Break(());
            let mut progress = |done, _| {
                if reported < Some(done) {
                    reported = Some(done);
                    progress(done, prompt_tokens);
                }
            };
            let mut reply = Reply::new(ReplySettings::plain(0, Sampling::GREEDY), &mut accept);
            reply.progress = Some(&mut progress);
            slot.run(prompt, &mut reply).await.map(|()| reply.cached.unwrap_or(0))
        };
        let mut slot = self.slots.take(prompt).await?;
        let restored = prefixes.restore(&mut slot, prompt).await?;
        let storable = start_of(prompt, slot.storable(prompt));
        if !stores || storable.tokens.is_empty() {
            return Ok(Prefilled { prompt_tokens, cached_tokens: compute(&mut slot, prompt).await?, stored: false });
        }
        let about = prefixes.about(&storable, slot.state_sizes(storable.tokens.len())?).await?;
        if restored == Some(prefixes.store.folder_for(&about)) {
            return Ok(Prefilled { prompt_tokens, cached_tokens: compute(&mut slot, prompt).await?, stored: true });
        }
        slot.clear_wrapped_rings()?;
        let cached_tokens = compute(&mut slot, &storable).await?;
        let stored = prefixes.store.store(&about, async |index| slot.read_state(index).await).await;
        if let Err(error) = &stored {
            prefixes.reporter.warn(format!("the prefix is not stored: {}", error.message));
        }
        if storable.tokens.len() < prompt_tokens {
            compute(&mut slot, prompt).await?;
        }
        Ok(Prefilled { prompt_tokens, cached_tokens, stored: stored.is_ok() })
    }
}
