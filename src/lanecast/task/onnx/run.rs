//! Runs what the importer has built: at the end, and on the way whenever it needs a value's elements.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use async_trait::async_trait;
use lanecast_backend::{Data, Device, Place, TensorMap};
use lanecast_base::{Reporter, Result, ensure, error, sort};
use lanecast_ir::{Bindings, Dim, Graph, Name, Node, Number, Numbers, Op, Type, Value, View};
use lanecast_onnx::{Check, Evaluator, Imported};
use ndarray::ArrayD;

use super::{Fetches, Tensor};
use crate::task::LoadOptions;
use crate::task::traces::{LoadedGraph, Loader};

/// Tensors up to this size may be worked out on the host, from feeds that are there.
const SMALL: usize = 256;

/// At one time, and in all. The host starts from the feeds each time, so a loop's later trips are left to segments,
/// which go on.
const MOST_HOST_NODES: usize = 1024;
const HOST_BUDGET: usize = 8 * MOST_HOST_NODES;

const MOST_VIEWS: usize = 16;

pub struct Evaluation<'a> {
    loader: &'a mut Loader,
    at: Bindings,
    feeds: &'a TensorMap,
    /// The feeds, and what earlier segments left.
    pub inputs: TensorMap,
    /// The input that stands for each value that has been computed.
    held: HashMap<Value, Value>,
    /// The feeds that have been read on the host.
    pub pinned: HashMap<Name, Rc<Vec<u8>>>,
    /// How often the device has had to run before the end.
    pub segments: usize,
    host_nodes: usize,
}

impl<'a> Evaluation<'a> {
    pub fn new(loader: &'a mut Loader, feeds: &'a TensorMap, at: Bindings) -> Self {
        let (held, pinned) = Default::default();
        Self { loader, at, feeds, inputs: feeds.clone(), held, pinned, segments: 0, host_nodes: 0 }
    }

    /// Loads what is left to compute.
    pub async fn finish(
        &mut self,
        Imported { mut graph, checks, .. }: Imported,
        fetches: &Fetches,
    ) -> Result<LoadedGraph> {
        let mut roots = Vec::new();
        let mut outputs = Vec::new();
        for (value, &(_, place)) in std::mem::take(&mut graph.outputs).into_iter().zip(fetches) {
            roots.push(if place == Place::Device { graph.packed(value)? } else { value });
            outputs.push((graph.ty(value).clone(), place));
        }
        self.load(&mut graph, roots, outputs, checks).await
    }

    async fn load(
        &mut self,
        graph: &mut Graph,
        mut roots: Vec<Value>,
        outputs: Vec<(Type, Place)>,
        checks: Vec<Check>,
    ) -> Result<LoadedGraph> {
        roots.extend(checks.iter().map(|check| check.culprit));
        let part = self.part(graph, roots)?;
        self.loader.load(part, self.at, outputs, checks).await
    }

    /// What it still takes to compute `roots`.
    fn part(&self, graph: &mut Graph, roots: Vec<Value>) -> Result<Graph> {
        graph.outputs = roots;
        let part = graph.rebuild(&self.held);
        graph.outputs.clear();
        part
    }

    /// The feeds that `part` reads, if it is small, the same in every run, and needs nothing from the device.
    fn host_feeds(&self, part: &Graph) -> Option<HashMap<Name, Rc<Vec<u8>>>> {
        let most = MOST_HOST_NODES.min(HOST_BUDGET - self.host_nodes);
        (part.nodes().len() <= most && part.nodes().iter().all(is_small_and_fixed)).then_some(())?;
        let bytes = |name: &Name| match self.feeds.find(name)? {
            Data::Host(bytes) => Some((name.clone(), bytes.clone())),
            Data::Device(_) => None,
        };
        part.input_nodes().map(|(name, ..)| bytes(name)).collect()
    }

    /// What to hold for `value`. Views of that cost nothing, unless a loop piles them up.
    fn source(&self, graph: &Graph, value: Value) -> Value {
        let is_source = |value: &Value| self.held.contains_key(value) || !matches!(graph.op(*value), Op::View(_));
        let chain = std::iter::successors(Some(value), |&value| graph.inputs(value).first().copied());
        chain.take(MOST_VIEWS).find(is_source).unwrap_or(value)
    }

    /// Computes `wanted`, and keeps the live values on the device for the segments to come.
    async fn segment(
        &mut self,
        graph: &mut Graph,
        wanted: Value,
        live: &[Value],
        checks: Vec<Check>,
    ) -> Result<Tensor> {
        ensure!(
            self.at.free == Bindings::default().free,
            UnsupportedArchitecture,
            "a symbolic trace cannot depend on data"
        );
        let live = sort::distinct(live.iter().map(|&value| self.source(graph, value)));
        // A feed or a constant can be had again for nothing.
        let is_given =
            |value: Value| matches!(graph.op(value), Op::Input { .. } | Op::Constant { .. } | Op::Literal { .. });
        let fresh: Vec<_> =
            live.iter().copied().filter(|&value| !self.held.contains_key(&value) && !is_given(value)).collect();
        let places = fresh.iter().map(|&value| (value, Place::Device)).chain([(wanted, Place::Host)]);
        let (roots, outputs) = places.map(|(value, place)| (value, (graph.ty(value).clone(), place))).unzip();
        let mut program = self.load(graph, roots, outputs, checks).await?;
        let mut read = self.inputs.clone();
        read.retain(|name| program.reads(name));
        let mut results = program.run(self.at, &read).await?;
        self.loader.put_by(program);
        self.segments += 1;

        self.held.retain(|value, _| live.binary_search(value).is_ok());
        let needed: HashSet<_> = self.held.values().filter_map(|&input| input_name(graph.op(input))).collect();
        self.inputs.retain(|name| needed.contains(name) || self.feeds.find(name).is_some());
        for (value, Tensor { data, .. }) in fresh.into_iter().zip(&results) {
            let (name, input) = graph.input_for(value)?;
            self.held.insert(value, input);
            self.inputs.insert(name, data.clone());
        }
        results.pop().ok_or_else(|| error!(Internal, "a segment gave no result"))
    }
}

#[async_trait(?Send)]
impl Evaluator for Evaluation<'_> {
    async fn evaluate(
        &mut self,
        graph: &mut Graph,
        wanted: Value,
        live: &[Value],
        checks: &mut Vec<Check>,
    ) -> Result<Numbers> {
        let part = self.part(graph, vec![wanted])?;
        let Tensor { dtype, shape, data } = match self.host_feeds(&part) {
            Some(feeds) => {
                self.pinned.extend(feeds);
                self.host_nodes += part.nodes().len();
                let outputs = vec![(graph.ty(wanted).clone(), Place::Host)];
                let mut interpreter = Loader::new(Device::interpreter(), LoadOptions::default(), Reporter::new(|_| {}));
                let on_host =
                    self.pinned.iter().map(|(name, bytes)| (name.clone(), Data::Host(bytes.clone()))).collect();
                interpreter.load(part, self.at, outputs, Vec::new()).await?.run(self.at, &on_host).await?.remove(0)
            }
            None => self.segment(graph, wanted, live, std::mem::take(checks)).await?,
        };
        let elements = dtype.decode(data.bytes().unwrap_or_default()).map(Number::from).collect();
        Ok(ArrayD::from_shape_vec(shape, elements)
            .map_err(|cause| error!(Internal, "a value was misread: {cause}"))?
            .into())
    }
}

fn input_name(op: &Op) -> Option<&Name> {
    if let Op::Input { name, .. } = op { Some(name) } else { None }
}

fn is_small_and_fixed(node: &Node) -> bool {
    let is_small = |shape: &[Dim]| Dim::product(shape).fixed().is_some_and(|count| count <= SMALL);
    let is_fixed = |dim: &Dim| dim.as_int().is_some();
    is_small(&node.outputs[0].shape)
        && node.outputs[0].shape.iter().all(is_fixed)
        && match &*node.op {
            Op::Literal { values, .. } => values.iter().all(|value| value.scalar().is_some()),
            Op::Reduce { over, .. } if !is_small(over) => false,
            Op::Map { formula, .. } | Op::Reduce { formula, .. } => formula.is_fixed(),
            Op::View(View::Slice { start, .. }) => is_fixed(start),
            Op::Input { .. } | Op::Constant { .. } | Op::View(_) | Op::Concat { .. } => true,
            _ => false,
        }
}
