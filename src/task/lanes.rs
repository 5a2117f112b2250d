//! Gives each request an engine of its own, a lane. Those beyond the last lane wait in the order they came.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard, Semaphore, SemaphorePermit};

use super::engine::Engine;
use crate::backend::Forks;
use crate::error::{Code, Result, error};
use crate::text::Prompt;

pub struct Lanes {
    /// All but the first are made when requests first overlap that far.
    engines: Vec<Mutex<Option<Engine>>>,
    /// Their indices. The one taken last is first.
    by_use: RefCell<Vec<usize>>,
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
        Self { engines, by_use: RefCell::new((0..count).rev().collect()), free: Semaphore::new(count), forks }
    }

    /// Of the free lanes, the one that holds most of the prompt. Of equals, the one that was taken longest ago.
    pub async fn take(&self, prompt: &Prompt) -> Result<Lane<'_>> {
        loop {
            let permit = self.free.acquire().await.map_err(|cause| error!(Internal, "{cause}"))?;
            let by_use = self.by_use.borrow().clone();
            let free = by_use.into_iter().filter_map(|lane| Some((lane, self.engines[lane].try_lock().ok()?)));
            let best = free.max_by_key(|(_, engine)| engine.as_ref().map(|engine| engine.shared_with(prompt)));
            let (lane, mut slot) = best.ok_or_else(|| error!(Internal, "no lane is free"))?;
            let engine = match slot.take() {
                Some(engine) => Ok(engine),
                None => (self.forks)(lane).await,
            };
            match engine {
                Ok(engine) => {
                    self.mark_used(lane);
                    return Ok(Lane { engine: MutexGuard::map(slot, |it| it.insert(engine)), _permit: permit });
                }
                // The lanes that there are will have to do.
                Err(error) if error.code == Code::OutOfMemory => permit.forget(),
                Err(error) => return Err(error),
            }
        }
    }

    fn mark_used(&self, lane: usize) {
        let mut by_use = self.by_use.borrow_mut();
        by_use.retain(|&other| other != lane);
        by_use.insert(0, lane);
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
