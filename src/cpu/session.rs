//! A model as a session, and as one of several slots.
//!
//! A step changes nothing but cache positions past its `past` until it has run to its end. So one that is cut short can
//! be forgotten, or run again.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use async_trait::async_trait;
use half::f16;
use half::slice::HalfFloatSliceExt;
use lanecast_base::{Error, Result, bail, sort};
use lanecast_ir::session::{Data, Forks, Place, Session, SlotSession, Step};
use lanecast_ir::{Bindings, DType, Name, Op, Storage};
use lanecast_simd::{FEW_TOKENS, Tensor};
use tokio::sync::Mutex;

use crate::lower::{Constants, Ending, Plan, Planner};
use crate::memory::{Buffer, Pool, copied, elements};
use crate::model::Model;
use crate::plan::Executor;
use crate::states::{States, copy_tokens};

/// The multiply-adds of a prompt's step, which other requests wait for, and the fewest tokens that keep a tile busy.
const STEP_WORK: u64 = 1 << 34;
const LEAST_STEP: usize = 48;

pub struct CpuSession {
    slot: usize,
    bounds: Bindings,
    shared: Rc<Shared>,
}

struct Shared {
    model: Model,
    sequences: RefCell<Vec<Sequence>>,
    /// They stay here until they have run.
    held: RefCell<Vec<Held>>,
    steps: Cell<u64>,
    machine: Mutex<Machine>,
}

#[derive(Default)]
pub struct Sequence {
    /// Each with the bytes that it was given.
    pub inputs: HashMap<Name, (Buffer, usize)>,
    pub states: States,
    finished: VecDeque<Vec<Data>>,
    /// Of a step that another slot has run, or of a call that could not tell.
    failure: Option<Error>,
}

/// One sequence's share of a step. Its sequence has its inputs.
#[derive(Clone)]
pub struct Held {
    number: u64,
    pub slot: usize,
    pub at: Bindings,
    pub outputs: Vec<Place>,
}

struct Machine {
    executor: Executor,
    pool: Pool,
    constants: Constants,
    /// If it was for one step.
    last: Option<(Held, Plan)>,
}

/// A cache or a recurrent state, as it is stored.
struct StateLayout {
    index: usize,
    is_cache: bool,
    dtype: DType,
    shape: Vec<usize>,
}

impl Sequence {
    fn feed(&mut self, name: &Name, bytes: &[u8]) -> Result<()> {
        match self.inputs.get_mut(name).filter(|(buffer, _)| buffer.size() >= bytes.len()) {
            Some((buffer, size)) => {
                buffer.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
                *size = bytes.len();
            }
            None => _ = self.inputs.insert(name.clone(), (Buffer::of(bytes)?, bytes.len())),
        }
        Ok(())
    }

    fn finish(&mut self, ending: &Ending) -> Result<()> {
        // SAFETY: the plan has run, and its ending's tensors are dense.
        let bytes = |tensor: &Tensor| -> &[u8] { unsafe { elements(tensor) } };
        if !ending.outputs.is_empty() {
            let outputs = ending.outputs.iter().map(|output| Ok(copied(output.as_ref().map_or(&[], bytes))?.into()));
            self.finished.push_back(outputs.collect::<Result<_>>()?);
        }
        if let Some((name, drawn)) = &ending.drawn {
            self.feed(name, bytes(drawn).rchunks(size_of::<i32>()).next().unwrap_or_default())?;
        }
        ending.caches.iter().try_for_each(|(index, all)| self.states.write_cache(*index, all))?;
        ending.recurrent.iter().try_for_each(|(index, state)| self.states.write_recurrent(*index, bytes(state)))
    }
}

impl Shared {
    /// Runs all the held steps as one, until none of those that `is_awaited` is left.
    async fn run(&self, is_awaited: impl Fn(&Held) -> bool) {
        while self.held.borrow().iter().any(&is_awaited) {
            let machine = &mut *self.machine.lock().await;
            let mut steps = self.held.borrow().clone();
            if !self.model.can_batch {
                steps = steps.into_iter().filter(&is_awaited).take(1).collect();
            }
            let is_among = |all: &[Held], step: &Held| all.iter().any(|other| other.number == step.number);
            let is_wanted = || steps.iter().all(|step| is_among(&self.held.borrow(), step));
            if !steps.iter().any(&is_awaited) {
                return;
            }
            match self.run_once(machine, &steps, &is_wanted).await {
                Ok(false) => continue,
                Ok(true) => {}
                Err(error) => {
                    let sequences = &mut *self.sequences.borrow_mut();
                    steps.iter().for_each(|step| sequences[step.slot].failure = Some(error.clone()));
                }
            }
            self.held.borrow_mut().retain(|step| !is_among(&steps, step));
        }
    }

    /// False if one of the steps was withdrawn meanwhile.
    async fn run_once(&self, machine: &mut Machine, steps: &[Held], is_wanted: &dyn Fn() -> bool) -> Result<bool> {
        let Machine { executor, pool, constants, last } = machine;
        let is_alike = |(old, _): &(Held, Plan)| {
            let past = |step: &Held| if self.model.can_advance { step.at.past } else { old.at.past };
            matches!(steps, [step] if (step.slot, &step.outputs) == (old.slot, &old.outputs)
                && Bindings { run: step.at.run, past: past(step), ..old.at } == step.at)
        };
        let plan = match last.take().filter(is_alike) {
            Some((old, plan)) if self.model.is_stateless && plan.reads(&self.sequences.borrow()[old.slot]) => plan,
            alike => Planner::new(&self.model, steps, &mut self.sequences.borrow_mut(), pool, constants)
                .plan(alike.map(|(_, plan)| plan).filter(|_| self.model.can_advance))?,
        };
        if !(constants.compute(executor, is_wanted).await? && executor.run(&plan.actions, is_wanted).await?) {
            return Ok(false);
        }
        let sequences = &mut *self.sequences.borrow_mut();
        steps.iter().zip(&plan.endings).try_for_each(|(step, ending)| sequences[step.slot].finish(ending))?;
        if let [step] = steps {
            *last = Some((step.clone(), plan));
        }
        Ok(true)
    }
}

impl CpuSession {
    pub fn new(model: Model, bounds: Bindings) -> Self {
        let executor = Executor::new(model.isa);
        let pool = Pool::for_graph(&model.graph);
        let machine = Mutex::new(Machine { executor, pool, constants: Constants::default(), last: None });
        let sequences = vec![Sequence::default()].into();
        let shared = Shared { model, sequences, held: RefCell::default(), steps: 0.into(), machine };
        Self { slot: 0, bounds, shared: shared.into() }
    }

    fn own<T>(&self, work: impl FnOnce(&mut Sequence) -> T) -> T {
        work(&mut self.shared.sequences.borrow_mut()[self.slot])
    }

    /// For a change that cannot fail now. The next step does.
    fn change(&self, work: impl FnOnce(&mut Sequence) -> Result<()>) {
        self.own(|own| own.failure = work(own).err().or(own.failure.take()));
    }

    /// The sampler's history comes after these.
    fn layouts(&self, tokens: usize) -> Vec<StateLayout> {
        let layouts = self.shared.model.graph.nodes().iter().filter_map(|node| {
            let (index, is_cache, dtype) = match *node.op {
                Op::State { index, storage: Storage::F16, .. } => (index, true, DType::F16),
                Op::State { index, .. } => (index, true, DType::F32),
                Op::Recurrent { index, ref ty } => (index, false, ty.dtype.widened()),
                _ => return None,
            };
            let shape = node.outputs[0].shape.iter().map(|size| size.at(Bindings::step(0, tokens)) as usize).collect();
            Some(StateLayout { index, is_cache, dtype, shape })
        });
        let mut layouts: Vec<_> = layouts.collect();
        sort::by_key(&mut layouts, |layout| layout.index);
        layouts
    }
}

/// Takes a step back when it is dropped, if that has not run.
struct Submitted<'a>(&'a mut CpuSession);

impl Drop for Submitted<'_> {
    fn drop(&mut self) {
        self.0.withdraw();
    }
}

#[async_trait(?Send)]
impl Session for CpuSession {
    fn bounds(&self) -> Bindings {
        self.bounds
    }

    fn most_in_flight(&self) -> usize {
        1
    }

    fn longest_step(&self, left: usize) -> usize {
        let most = (STEP_WORK / self.shared.model.token_work.max(1)).clamp(LEAST_STEP as u64, 1 << 16) as usize;
        let most = most / LEAST_STEP * LEAST_STEP;
        // A few tokens would take other kernels, and round otherwise.
        if left <= most + FEW_TOKENS { left.max(most) } else { most }
    }

    fn kernels(&self, _new: usize) -> Vec<&str> {
        Vec::new()
    }

    async fn submit(&mut self, step: Step<'_>) -> Result<()> {
        self.hold(step).await?;
        Submitted(self).0.release().await
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        self.release().await?;
        // Gives the caller a chance to cancel between steps.
        futures_lite::future::yield_now().await;
        Ok(self.own(|own| own.finished.pop_front()))
    }

    fn slot(&mut self) -> Result<&mut dyn SlotSession> {
        Ok(self)
    }
}

#[async_trait(?Send)]
impl SlotSession for CpuSession {
    fn forks(&self) -> Forks {
        let bounds = self.bounds;
        let shared = self.shared.clone();
        Box::new(move |slot| {
            let mut sequences = shared.sequences.borrow_mut();
            let count = sequences.len().max(slot + 1);
            sequences.resize_with(count, Sequence::default);
            let fork: Box<dyn Session> = Box::new(Self { slot, bounds, shared: shared.clone() });
            Box::pin(async { Ok(fork) })
        })
    }

    async fn hold(&mut self, Step { at, inputs, outputs }: Step<'_>) -> Result<()> {
        self.release().await?;
        for (name, data) in inputs.iter() {
            self.shared.model.graph.declared_inputs().check(name)?;
            let Some(bytes) = data.bytes() else { bail!(InvalidArgument, "the cpu backend cannot read a GPU buffer") };
            self.own(|own| own.feed(name, bytes))?;
        }
        let number = self.shared.steps.replace(self.shared.steps.get() + 1);
        self.shared.held.borrow_mut().push(Held { number, slot: self.slot, at, outputs: outputs.into() });
        Ok(())
    }

    async fn release(&mut self) -> Result<()> {
        self.shared.run(|step| step.slot == self.slot).await;
        self.own(|own| own.failure.take()).map_or(Ok(()), Err)
    }

    fn withdraw(&mut self) -> bool {
        self.shared.held.borrow_mut().extract_if(.., |step| step.slot == self.slot).count() > 0
    }

    fn save(&mut self, checkpoint: usize) {
        self.own(|own| own.states.checkpoints[checkpoint] = own.states.recurrent.clone());
    }

    fn restore(&mut self, checkpoint: usize) {
        self.own(|own| own.states.recurrent = own.states.checkpoints[checkpoint].clone());
    }

    fn clear(&mut self) {
        self.withdraw();
        self.own(|own| own.states = States::default());
    }

    async fn reserve(&mut self, _tokens: usize) -> Result<()> {
        self.shared.run(|_| true).await;
        Ok(())
    }

    fn copy_slot(&mut self, from: usize, tokens: usize) {
        let mut copy = States::default();
        let copied = self.shared.sequences.borrow()[from].states.copy_to(&mut copy, tokens);
        self.change(|own| copied.map(|()| own.states = copy));
    }

    fn state_sizes(&self, tokens: usize) -> Vec<usize> {
        let sizes = self.layouts(tokens).into_iter().map(|it| it.shape.iter().product::<usize>() * it.dtype.bytes());
        sizes.chain([tokens * size_of::<u32>()]).collect()
    }

    async fn read_state(&mut self, index: usize, tokens: usize) -> Result<Vec<u8>> {
        let layout = self.layouts(tokens).into_iter().nth(index);
        self.own(|Sequence { states, .. }| match layout {
            None => Ok(states.history.borrow().iter().take(tokens).flat_map(|token| token.to_le_bytes()).collect()),
            Some(StateLayout { index, is_cache: false, .. }) => {
                Ok(states.recurrent.get(&index).map(|state| state.bytes().to_vec()).unwrap_or_default())
            }
            Some(StateLayout { index, dtype, shape, .. }) => {
                let mut floats = vec![0f32; shape.iter().product()];
                copy_tokens(
                    &states.cache(index, &shape)?,
                    &Tensor::dense(floats.as_mut_ptr().cast(), DType::F32, &shape),
                );
                Ok(dtype.encode(floats.into_iter().map(Into::into)))
            }
        })
    }

    fn write_state(&mut self, index: usize, tokens: usize, bytes: &[u8]) {
        let layout = self.layouts(tokens).into_iter().nth(index);
        self.change(|Sequence { states, .. }| match layout {
            None => {
                states.history.replace(bytemuck::pod_collect_to_vec(bytes));
                Ok(())
            }
            Some(StateLayout { index, is_cache: false, .. }) => states.write_recurrent(index, bytes),
            Some(StateLayout { index, dtype, shape, .. }) => {
                let mut floats: Vec<f32> = match dtype {
                    DType::F16 => bytemuck::pod_collect_to_vec::<_, f16>(bytes).to_f32_vec(),
                    _ => bytemuck::pod_collect_to_vec(bytes),
                };
                floats.resize(shape.iter().product(), 0.0);
                states.write_cache(index, &Tensor::dense(floats.as_mut_ptr().cast(), DType::F32, &shape))
            }
        });
    }
}
