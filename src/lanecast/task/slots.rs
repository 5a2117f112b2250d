//! Gives each request an engine of its own, a slot, with as much of its prompt as any slot has cached.
//!
//! A slot keeps its conversation after the request, until its room is needed. Only `parallel` requests run at once, and
//! the others wait in the order they came.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use lanecast_backend::Forks;
use lanecast_base::{Code, Result, error};
use lanecast_text::Prompt;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard, Notify, Semaphore, SemaphorePermit};

use super::engine::{Conversation, Engine, Reply};

/// The most that the caches of idle conversations take, beside the largest of them.
const KEPT_BYTES: usize = if cfg!(target_arch = "wasm32") { 256 << 20 } else { 1 << 30 };

/// A request waits for another one's prompt if that spares it this many tokens, or all of its own.
const WORTH_WAITING: usize = 16;

pub struct Slots {
    /// All but the first are made when they are first needed.
    engines: Vec<Mutex<Option<Engine>>>,
    /// What those that have been made hold, with their indices. The one taken last is first.
    by_use: RefCell<Vec<(usize, Rc<RefCell<Conversation>>)>>,
    /// It is lowered if the device has no room for another.
    most: Cell<usize>,
    free: Semaphore,
    /// One request at a time finds its slot, so that the next can see what that one is about to compute.
    admission: Mutex<()>,
    /// What a slot takes for good once it has been made.
    least_bytes: usize,
    /// How many requests have a cache. Those that have made way for the others do not.
    working: Cell<usize>,
    /// Tells that a prompt has come further, or that a slot has been given back.
    changed: Notify,
    ended: Notify,
    forks: Forks<Engine>,
}

pub struct Slot<'a> {
    index: usize,
    engine: MappedMutexGuard<'a, Engine>,
    slots: &'a Slots,
    is_working: bool,
    admission: Option<MutexGuard<'a, ()>>,
    /// Dropped last, so that whoever gets it finds an engine unlocked.
    _permit: SemaphorePermit<'a>,
}

impl Slots {
    pub fn new(mut first: Engine, parallel: usize) -> Result<Self> {
        let count = first.runner.bounds().slots;
        Ok(Self {
            forks: first.forks()?,
            admission: Mutex::new(()),
            least_bytes: first.runner.session.slot()?.least_bytes(),
            by_use: vec![(0, first.conversation())].into(),
            engines: [Some(first)].into_iter().chain((1..count).map(|_| None)).map(Mutex::new).collect(),
            most: count.into(),
            free: Semaphore::new(parallel.min(count)),
            working: 0.into(),
            changed: Notify::new(),
            ended: Notify::new(),
        })
    }

    /// A slot with the longest prefix of the prompt that any has.
    pub async fn take(&self, prompt: &Prompt) -> Result<Slot<'_>> {
        let mut slot = loop {
            let permit = self.free.acquire().await.map_err(|cause| error!(Internal, "{cause}"))?;
            let mut admission = self.admission.lock().await;
            while self.is_being_computed(prompt) {
                drop(admission);
                self.changed.notified().await;
                admission = self.admission.lock().await;
            }
            if let Some((index, engine)) = self.choose(prompt).await? {
                self.working.update(|working| working + 1);
                break Slot {
                    index,
                    engine,
                    slots: self,
                    is_working: true,
                    admission: Some(admission),
                    _permit: permit,
                };
            }
            // The slots that there are will have to do.
            permit.forget();
        };
        slot.mark_used();
        let own = worth(&slot.conversation().borrow(), prompt);
        if let Some((index, other)) = self.best(prompt).filter(|(_, other)| worth(&other.borrow(), prompt) > own) {
            match slot.copy_from(index, &other, prompt).await {
                // There is no room for both, so the other conversation loses its end, unless it is at work.
                Err(error) if error.code == Code::OutOfMemory => {
                    if let Some(other) = self.idle().into_iter().find(|(other, _)| *other == index) {
                        (slot.index, slot.engine) = other;
                        slot.mark_used();
                    }
                }
                copied => copied?,
            }
        }
        self.trim()?;
        Ok(slot)
    }

    /// Forgets all conversations that are idle.
    pub fn clear(&self) -> Result<()> {
        self.idle().into_iter().try_for_each(|(_, mut engine)| engine.clear())
    }

    /// Whether another request is about to cache more of the prompt, as the first of several choices does.
    fn is_being_computed(&self, prompt: &Prompt) -> bool {
        let cached = self.best(prompt).map_or(0, |(_, best)| best.borrow().reusable_for(prompt));
        self.by_use.borrow().iter().filter(|(index, _)| self.is_busy(*index)).any(|(_, other)| {
            let other = other.borrow();
            let shared = other.promises(prompt);
            let is_worth_it =
                shared >= cached + WORTH_WAITING || (shared > cached && shared + 1 == prompt.tokens.len());
            is_worth_it && other.cached() < shared
        })
    }

    fn is_busy(&self, index: usize) -> bool {
        self.engines[index].try_lock().is_err()
    }

    /// The conversation that has most of the prompt. Of equals, the latest.
    fn best(&self, prompt: &Prompt) -> Option<(usize, Rc<RefCell<Conversation>>)> {
        self.by_use.borrow().iter().rev().max_by_key(|(_, other)| worth(&other.borrow(), prompt)).cloned()
    }

    /// The idle slots, the one that was taken longest ago first.
    fn idle(&self) -> Vec<(usize, MappedMutexGuard<'_, Engine>)> {
        let engine = |index: usize| MutexGuard::try_map(self.engines[index].try_lock().ok()?, Option::as_mut).ok();
        self.by_use.borrow().iter().rev().filter_map(|&(index, _)| Some((index, engine(index)?))).collect()
    }

    /// The slot whose conversation the prompt continues, or else a new one, or else the one that was idle longest.
    async fn choose(&self, prompt: &Prompt) -> Result<Option<(usize, MappedMutexGuard<'_, Engine>)>> {
        let mut idle = self.idle();
        let has_idle = !idle.is_empty();
        idle.retain_mut(|(_, engine)| {
            let conversation = engine.conversation();
            let shared = conversation.borrow().shared_with(prompt);
            // Two copies of so much could not both be kept.
            conversation.borrow().is_continued_by(prompt)
                || engine.bytes_for(shared).is_ok_and(|bytes| bytes > KEPT_BYTES)
        });
        let continued = idle.into_iter().max_by_key(|(_, engine)| worth(&engine.conversation().borrow(), prompt));
        if continued.is_some() {
            return Ok(continued);
        }
        let most =
            if has_idle { self.most.get().min(1 + KEPT_BYTES / self.least_bytes.max(1)) } else { self.most.get() };
        let unmade = |index: usize| self.engines[index].try_lock().ok().filter(|engine| engine.is_none());
        if let Some((index, guard)) = (0..most).find_map(|index| Some((index, unmade(index)?))) {
            match (self.forks)(index).await {
                Ok(engine) => return Ok(Some((index, MutexGuard::map(guard, |it| it.insert(engine))))),
                Err(error) if error.code == Code::OutOfMemory => self.most.set(index),
                Err(error) => return Err(error),
            }
        }
        Ok(self.idle().into_iter().next())
    }

    /// Drops the oldest idle conversations while those beside the largest take too much memory.
    fn trim(&self) -> Result<()> {
        let mut idle = self.idle();
        let sizes = idle.iter_mut().map(|(_, engine)| {
            let tokens = engine.runner.past.get();
            engine.bytes_for(tokens)
        });
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        for (oldest, (_, engine)) in idle.iter_mut().enumerate() {
            let kept = &sizes[oldest..];
            let largest = kept.iter().copied().fold(0, usize::max);
            if kept.iter().copied().fold(0, usize::saturating_add) - largest > KEPT_BYTES {
                engine.clear()?;
            }
        }
        Ok(())
    }
}

/// What a conversation spares the prompt. If that is equal, one that shares more tells where to save a checkpoint.
fn worth(conversation: &Conversation, prompt: &Prompt) -> [usize; 2] {
    [conversation.reusable_for(prompt), conversation.shared_with(prompt).min(conversation.cached())]
}

impl<'a> Slot<'a> {
    /// Lets the next request find its slot. Running a prompt does so too.
    pub fn admit_next(&mut self) {
        self.admission = None;
    }

    /// Generates the reply to the prompt. With a budget of zero it only computes the prompt.
    pub async fn run<'b>(&mut self, prompt: &Prompt, reply: &mut Reply<'b>) -> Result<()>
    where
        'a: 'b,
    {
        let begun = self.engine.begin(prompt).await;
        self.admit_next();
        begun.or_else(|error| self.engine.clear().and(Err(error)))?;
        reply.waiting = Some(&self.slots.changed);
        loop {
            let outcome = match reply.settings.budget {
                0 => self.engine.compute(reply).await,
                _ => self.engine.generate(reply).await,
            };
            let Err(error) = outcome else { return Ok(()) };
            if error.code != Code::OutOfMemory || !self.make_room().await? {
                self.engine.clear()?;
                return Err(error);
            }
        }
    }

    /// Drops an idle conversation. If there is none, it drops its own cache until another request has ended, as vLLM
    /// preempts a sequence. False if no other request has one.
    async fn make_room(&mut self) -> Result<bool> {
        if self.evict()? {
            return Ok(true);
        }
        let slots = self.slots;
        if slots.working.get() == 1 {
            return Ok(false);
        }
        self.engine.clear()?;
        self.set_working(false);
        slots.changed.notify_waiters();
        slots.ended.notified().await;
        self.set_working(true);
        Ok(true)
    }

    /// Drops the conversation that has been idle longest. False if there is none.
    pub fn evict(&self) -> Result<bool> {
        let oldest = self.slots.idle().into_iter().find(|(_, engine)| engine.runner.past.get() > 0);
        oldest.map_or(Ok(false), |(_, mut engine)| engine.clear().map(|()| true))
    }

    fn mark_used(&self) {
        let by_use = &mut *self.slots.by_use.borrow_mut();
        by_use.retain(|(other, _)| *other != self.index);
        by_use.insert(0, (self.index, self.conversation()));
    }

    fn set_working(&mut self, is_working: bool) {
        let was_working = std::mem::replace(&mut self.is_working, is_working);
        self.slots.working.update(|working| working + usize::from(is_working) - usize::from(was_working));
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        // It may have reserved room for a prompt that it never began.
        if self.engine.runner.past.get() == 0 {
            _ = self.engine.clear();
        }
        self.set_working(false);
        self.slots.changed.notify_waiters();
        self.slots.ended.notify_waiters();
    }
}

impl Deref for Slot<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for Slot<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}
