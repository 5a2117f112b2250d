//! Gives each request an engine of its own, a lane. Those beyond the last lane wait in the order they came.

use std::ops::{Deref, DerefMut};

use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard, Semaphore, SemaphorePermit};

use super::engine::Engine;
use crate::backend::Forks;
use crate::error::{Code, Result, error};
use crate::text::Prompt;

pub struct Lanes {
    /// All but the first are made when requests first overlap that far.
    engines: Vec<Mutex<Option<Engine>>>,
    free: Semaphore,
    forks: Forks<Engine>,
}

pub struct Lane<'a> {
    engine: MappedMutexGuard<'a, Engine>,
    /// Dropped last, so that whoever gets it finds an engine unlocked.
    _permit: SemaphorePermit<'a>,
}

impl Lanes {
    pub fn new(first: Engine) -> Self {
        let (count, forks) = (first.lanes(), first.forks());
        let engines = [Some(first)].into_iter().chain((1..count).map(|_| None)).map(Mutex::new).collect();
        Self { engines, free: Semaphore::new(count), forks }
    }

    /// Of the free lanes, the one that holds most of the prompt.
    pub async fn take(&self, prompt: &Prompt) -> Result<Lane<'_>> {
        loop {
            let permit = self.free.acquire().await.map_err(|cause| error!(Internal, "{cause}"))?;
            let free = self.engines.iter().enumerate().filter_map(|(lane, it)| Some((lane, it.try_lock().ok()?)));
            let best = free.rev().max_by_key(|(_, engine)| engine.as_ref().map(|engine| engine.shared_with(prompt)));
            let (lane, mut slot) = best.ok_or_else(|| error!(Internal, "no lane is free"))?;
            let engine = match slot.take() {
                Some(engine) => Ok(engine),
                None => (self.forks)(lane).await,
            };
            match engine {
                Ok(engine) => {
                    return Ok(Lane { engine: MutexGuard::map(slot, |it| it.insert(engine)), _permit: permit });
                }
                // The lanes that there are will have to do.
                Err(error) if error.code == Code::OutOfMemory => permit.forget(),
                Err(error) => return Err(error),
            }
        }
    }
}

impl Deref for Lane<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for Lane<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}
