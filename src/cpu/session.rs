//! The interpreter as a session, and as one of several slots.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use async_trait::async_trait;
use half::f16;
use lanecast_base::{Reporter, Result, bail, sort};
use lanecast_ir::session::{Data, Forks, Session, SlotSession, Step};
use lanecast_ir::{Bindings, DType, Graph, Op, Storage};

use super::batch::{self, SlotStep};
use super::{Array, CpuWeights, Evaluator, Floats, MatMulMode, States};

pub struct Interpreter {
    slot: usize,
    bounds: Bindings,
    shared: Rc<Slots>,
}

struct Slots {
    evaluators: RefCell<Vec<Evaluator>>,
    held: RefCell<Vec<SlotStep>>,
    /// Of a step that another slot has run.
    failures: RefCell<Vec<(usize, lanecast_base::Error)>>,
}

/// A cache or a recurrent state, as it is stored.
struct StateLayout {
    index: usize,
    is_cache: bool,
    dtype: DType,
    shape: Vec<usize>,
}

impl Interpreter {
    /// Adds to `weights` what they lack.
    pub async fn load(
        graph: Graph,
        bounds: Bindings,
        matmul_mode: MatMulMode,
        weights: &mut CpuWeights,
        reporter: &Reporter,
    ) -> Result<Self> {
        let evaluators = vec![Evaluator::load(graph, matmul_mode, weights, reporter).await?].into();
        Ok(Self {
            slot: 0,
            bounds,
            shared: Slots { evaluators, held: RefCell::default(), failures: RefCell::default() }.into(),
        })
    }

    fn own(&self) -> RefMut<'_, Evaluator> {
        RefMut::map(self.shared.evaluators.borrow_mut(), |all| &mut all[self.slot])
    }

    fn begin(&self, Step { at, inputs, outputs }: Step<'_>) -> Result<SlotStep> {
        let own = &mut *self.own();
        for (name, data) in inputs.iter() {
            own.graph.declared_inputs().check(name)?;
            let Data::Host(bytes) = data else { bail!(InvalidArgument, "the cpu backend cannot read a GPU buffer") };
            own.inputs.insert(name.clone(), (bytes.clone(), None));
        }
        Ok(SlotStep { slot: self.slot, at, outputs: outputs.into() })
    }

    fn run_held(&self) {
        let steps = self.shared.held.take();
        if !steps.is_empty()
            && let Err(error) = batch::run(&mut self.shared.evaluators.borrow_mut(), &steps)
        {
            self.shared.failures.borrow_mut().extend(steps.iter().map(|step| (step.slot, error.clone())));
        }
    }

    /// The sampler's history comes after these.
    fn layouts(&self, tokens: usize) -> Vec<StateLayout> {
        let graph = self.own().graph.clone();
        let layouts = graph.nodes().iter().filter_map(|node| {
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

#[async_trait(?Send)]
impl Session for Interpreter {
    fn bounds(&self) -> Bindings {
        self.bounds
    }

    fn most_in_flight(&self) -> usize {
        1
    }

    fn kernels(&self, _new: usize) -> Vec<&str> {
        Vec::new()
    }

    async fn submit(&mut self, step: Step<'_>) -> Result<()> {
        self.release().await?;
        let step = self.begin(step)?;
        batch::run(&mut self.shared.evaluators.borrow_mut(), &[step])
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        self.release().await?;
        // Gives the caller a chance to cancel between steps.
        futures_lite::future::yield_now().await;
        Ok(self.own().finished.pop_front())
    }

    fn slot(&mut self) -> Result<&mut dyn SlotSession> {
        Ok(self)
    }
}

#[async_trait(?Send)]
impl SlotSession for Interpreter {
    fn forks(&self) -> Forks {
        let bounds = self.bounds;
        let shared = self.shared.clone();
        Box::new(move |slot| {
            let mut evaluators = shared.evaluators.borrow_mut();
            while evaluators.len() <= slot {
                let fork = evaluators[0].fork();
                evaluators.push(fork);
            }
            let fork: Box<dyn Session> = Box::new(Self { slot, bounds, shared: shared.clone() });
            Box::pin(async { Ok(fork) })
        })
    }

    async fn hold(&mut self, step: Step<'_>) -> Result<()> {
        self.release().await?;
        let step = self.begin(step)?;
        self.shared.held.borrow_mut().push(step);
        Ok(())
    }

    async fn release(&mut self) -> Result<()> {
        if self.shared.held.borrow().iter().any(|step| step.slot == self.slot) {
            self.run_held();
        }
        let failure = self.shared.failures.borrow_mut().extract_if(.., |(slot, _)| *slot == self.slot).next();
        failure.map_or(Ok(()), |(_, error)| Err(error))
    }

    fn save(&mut self, checkpoint: usize) {
        let states = &mut self.own().states;
        states.checkpoints[checkpoint] = states.recurrent.clone();
    }

    fn restore(&mut self, checkpoint: usize) {
        let states = &mut self.own().states;
        states.recurrent = states.checkpoints[checkpoint].clone();
    }

    fn clear(&mut self) {
        self.shared.held.borrow_mut().retain(|step| step.slot != self.slot);
        self.own().states = States::default();
    }

    async fn reserve(&mut self, _tokens: usize) -> Result<()> {
        self.run_held();
        Ok(())
    }

    fn copy_slot(&mut self, from: usize, tokens: usize) {
        let evaluators = &mut *self.shared.evaluators.borrow_mut();
        let States { caches, recurrent, checkpoints, history } = &evaluators[from].states;
        evaluators[self.slot].states = States {
            caches: caches.prefix(tokens),
            recurrent: recurrent.clone(),
            checkpoints: checkpoints.clone(),
            history: history.clone(),
        };
    }

    fn state_sizes(&self, tokens: usize) -> Vec<usize> {
        let sizes = self.layouts(tokens).into_iter().map(|it| it.shape.iter().product::<usize>() * it.dtype.bytes());
        sizes.chain([tokens * size_of::<u32>()]).collect()
    }

    async fn read_state(&mut self, index: usize, tokens: usize) -> Result<Vec<u8>> {
        let layout = self.layouts(tokens).into_iter().nth(index);
        let states = &self.own().states;
        let Some(StateLayout { index, is_cache, dtype, shape }) = layout else {
            return Ok(states.history.iter().take(tokens).flat_map(|token| token.to_le_bytes()).collect());
        };
        let array = if is_cache {
            Some(Array::Floats(states.caches.copy(index, &shape)))
        } else {
            states.recurrent.get(&index).cloned()
        };
        Ok(array.map(|array| dtype.encode(array.scalars())).unwrap_or_default())
    }

    fn write_state(&mut self, index: usize, tokens: usize, bytes: &[u8]) {
        let layout = self.layouts(tokens).into_iter().nth(index);
        let states = &mut self.own().states;
        match layout {
            None => states.history = bytemuck::pod_collect_to_vec(bytes),
            Some(StateLayout { index, is_cache: false, dtype, shape }) => {
                states.recurrent.extend(Array::collect(dtype, &shape, dtype.decode(bytes)).map(|array| (index, array)));
            }
            Some(StateLayout { index, dtype, shape, .. }) => {
                let values = match dtype {
                    DType::F16 => bytes.as_chunks().0.iter().map(|&half| f16::from_le_bytes(half).to_f32()).collect(),
                    _ => bytemuck::pod_collect_to_vec(bytes),
                };
                states.caches.replace(index, Floats::from_shape_vec(shape, values).unwrap_or_default());
            }
        }
    }
}
