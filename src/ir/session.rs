//! How a graph is run, whichever backend runs it.

use std::any::Any;
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use lanecast_base::{Error, Result, error};
use serde::{Deserialize, Serialize};

use crate::Bindings;
pub use crate::tensor_map::TensorMap;

/// How many copies of its recurrent states a decoder can keep.
pub const CHECKPOINTS: usize = 5;

/// The elements of a tensor, little-endian and in row-major order.
#[derive(Clone)]
pub enum Data {
    Host(Rc<Vec<u8>>),
    /// In a buffer, whose type only its backend knows.
    Device(Rc<dyn Any>),
}

/// Some bytes of a tensor, and where they go in another.
pub struct Splice {
    pub from: Data,
    pub bytes: Range<usize>,
    pub to: usize,
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Host(Rc::new(bytes))
    }
}

impl Data {
    pub fn of<T: bytemuck::Pod>(values: &[T]) -> Self {
        bytemuck::pod_collect_to_vec::<T, u8>(values).into()
    }

    /// An input of `length` bytes, of which only those of `splices` may be read. Those on a device stay there.
    pub fn spliced(length: usize, splices: Vec<Splice>) -> Self {
        if splices.iter().any(|splice| splice.from.bytes().is_none()) {
            return Self::Device(Rc::new(splices));
        }
        let mut all = vec![0; length];
        for Splice { from, bytes, to } in splices {
            all[to..][..bytes.len()].copy_from_slice(&from.bytes().unwrap_or_default()[bytes]);
        }
        all.into()
    }

    /// `None` unless they are on the host.
    pub fn bytes(&self) -> Option<&[u8]> {
        if let Self::Host(bytes) = self { Some(bytes) } else { None }
    }

    pub fn values<T: bytemuck::Pod>(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(self.bytes().unwrap_or_default())
    }
}

/// Where an output is wanted. For the cpu backend both are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Host,
    Device,
    /// It comes back empty.
    #[serde(skip)]
    Nowhere,
}

/// One run of a graph.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub at: Bindings,
    /// The inputs that change. One that no step has given yet is an error, and so is a name that the graph lacks.
    pub inputs: &'a TensorMap,
    /// A place for each wanted output, from the first. They come as their widened types.
    pub outputs: &'a [Place],
}

pub fn missing_input(name: &str) -> Error {
    error!(InvalidArgument, "input {name:?} of the graph has not been given")
}

/// What a session takes of a GPU's memory.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Footprint {
    /// The most that the device's buffers have held at once.
    pub peak_bytes: u64,
    pub weight_bytes: u64,
    pub cache_bytes: u64,
    /// What does not grow with the context: intermediate values, inputs, recurrent states with their checkpoints, and
    /// the caches' least spare room.
    pub scratch_bytes: u64,
}

/// A graph with its weights and states on a device. Steps run in the order they are submitted.
#[async_trait(?Send)]
pub trait Session {
    /// The largest step, and the longest past, that it can run.
    fn bounds(&self) -> Bindings;

    /// The most steps that are worth submitting before the first is received.
    fn most_in_flight(&self) -> usize;

    /// The longest step to take now, with that many tokens of a prompt left. Short ones may spare waiting for shaders.
    fn longest_step(&self, _left: usize) -> usize {
        usize::MAX
    }

    /// Waits for the shaders that are compiling in the background.
    async fn warm(&mut self) -> Result<()> {
        Ok(())
    }

    /// The kernel of each dispatch in a step of `new` tokens.
    fn kernels(&self, new: usize) -> Vec<&str>;

    /// With that many tokens in its caches. `None` unless it is on a GPU.
    fn footprint(&self, _tokens: usize) -> Option<Footprint> {
        None
    }

    async fn submit(&mut self, step: Step<'_>) -> Result<()>;

    /// The outputs of the oldest step that asked for any; `None` if none is waiting.
    /// Nothing is lost if the future is dropped.
    async fn receive(&mut self) -> Result<Option<Vec<Data>>>;

    /// What a decoder needs besides. A graph that runs in stages has no states, and so is no slot.
    fn slot(&mut self) -> Result<&mut dyn SlotSession> {
        Err(error!(UnsupportedOp, "a graph with float64 ops cannot generate on a GPU"))
    }
}

/// Makes the session of another slot, from 1 up to the bounds' `slots`. It has the same weights, and states of its own.
pub type Forks<T = Box<dyn Session>> = Box<dyn Fn(usize) -> LocalBoxFuture<'static, Result<T>>>;

/// The states of one sequence, beside those of the other slots.
#[async_trait(?Send)]
pub trait SlotSession {
    fn forks(&self) -> Forks;

    /// Keeps a step back, to run with those of other slots. Only `release` and `receive` may follow.
    async fn hold(&mut self, step: Step<'_>) -> Result<()>;

    /// Runs the held step, and with it those of the other slots, unless one of them has done so.
    async fn release(&mut self) -> Result<()>;

    /// Takes the held step back, if it has not run and the device can spare itself the work. Tells whether it did.
    fn withdraw(&mut self) -> bool {
        false
    }

    /// A step may have a shorter past than the one before it, but none below this, other than zero.
    fn shortest_past(&self) -> usize {
        0
    }

    /// Copies the recurrent states, as the steps so far leave them, to one of the `CHECKPOINTS`.
    fn save(&mut self, checkpoint: usize);

    fn restore(&mut self, checkpoint: usize);

    /// Leaves the room of its caches to the other slots. The next step must have no past.
    fn clear(&mut self);

    /// Makes room for that many tokens, and runs the steps that any slot holds.
    async fn reserve(&mut self, tokens: usize) -> Result<()>;

    /// Takes another slot's states and checkpoints, and the first `tokens` of its caches. It must follow `reserve`.
    fn copy_slot(&mut self, from: usize, tokens: usize);

    /// What a slot takes for good once it has been made, however short its sequence is.
    fn least_bytes(&self) -> usize {
        0
    }

    /// The bytes of each cache and state after that many tokens. Sessions that agree in these store them alike.
    fn state_sizes(&self, tokens: usize) -> Vec<usize>;

    /// One of those, just after a step that has ended at `tokens`.
    async fn read_state(&mut self, index: usize, tokens: usize) -> Result<Vec<u8>>;

    /// Puts back what `read_state` gave. It must follow `reserve`.
    fn write_state(&mut self, index: usize, tokens: usize, bytes: &[u8]);
}
