//! A graph, or a segment of one, loaded on a device.

use lanecast_backend::{Device, Place, Session, Step, TensorMap};
use lanecast_base::{Reporter, Result};
use lanecast_ir::{Bindings, Dim, Graph, Name, Type};
use lanecast_onnx::Check;
use web_time::Instant;

use super::work;
use crate::task::{LoadOptions, Tensor};

const KEPT_SEGMENTS: usize = 8;

pub struct Loader {
    pub device: Device,
    pub reporter: Reporter,
    /// Where a sized trace leaves its first output.
    pub place: Place,
    /// See `Graph::may_round`.
    pub may_round: bool,
    options: LoadOptions,
    /// Segments of earlier runs, the latest last. Those before the first value that differs come out the same.
    spare: Vec<LoadedGraph>,
}

pub struct LoadedGraph {
    /// As it was before the passes.
    graph: Graph,
    session: Box<dyn Session>,
    outputs: Vec<(Type, Place)>,
    /// Their culprits follow the outputs.
    checks: Vec<Check>,
}

impl Loader {
    pub fn new(device: Device, options: LoadOptions, reporter: Reporter) -> Self {
        Self { device, reporter, place: Place::Host, may_round: false, options, spare: Vec::new() }
    }

    pub async fn load(
        &mut self,
        graph: Graph,
        at: Bindings,
        outputs: Vec<(Type, Place)>,
        checks: Vec<Check>,
    ) -> Result<LoadedGraph> {
        work::check(&graph, at)?;
        // A plan cuts long work into parts only up to its own ceiling.
        let is_same = |spare: &LoadedGraph| {
            spare.graph.outputs == graph.outputs
                && spare.graph.nodes() == graph.nodes()
                && spare.graph.declared_inputs() == graph.declared_inputs()
                && spare.session.bounds().ceiling().free == at.ceiling().free
        };
        let session = match self.spare.iter().position(is_same) {
            Some(index) => self.spare.remove(index).session,
            None => {
                let start = Instant::now();
                let mut optimized = self.options.optimize(graph.clone(), self.device.hardware())?.graph;
                optimized.may_round = self.may_round;
                let [before, after] = [&graph, &optimized].map(|graph| graph.nodes().len());
                let time = start.elapsed();
                self.reporter
                    .detail(format!("optimized {before} nodes to {after} in {:.1} ms", time.as_secs_f64() * 1e3));
                self.device.load(optimized, at, &self.reporter).await?
            }
        };
        Ok(LoadedGraph { graph, session, outputs, checks })
    }

    pub fn put_by(&mut self, segment: LoadedGraph) {
        self.spare.push(segment);
        // The first segment is mostly the largest, and the likeliest to come again.
        if self.spare.len() > KEPT_SEGMENTS {
            let smallest = (0..KEPT_SEGMENTS).min_by_key(|&index| self.spare[index].graph.nodes().len());
            self.spare.remove(smallest.unwrap_or(0));
        }
    }
}

impl LoadedGraph {
    pub fn reads(&self, input: &Name) -> bool {
        self.graph.input_nodes().any(|(name, ..)| name == input)
    }

    /// The outputs for the host come in their own types, and those on the device as the graph left them.
    pub async fn run(&mut self, at: Bindings, inputs: &TensorMap) -> Result<Vec<Tensor>> {
        let places: Vec<_> =
            self.outputs.iter().map(|&(_, place)| place).chain(self.checks.iter().map(|_| Place::Host)).collect();
        self.session.submit(Step { at, inputs, outputs: &places }).await?;
        let results = self.session.receive().await?.unwrap_or_default();
        for (check, culprit) in self.checks.iter().zip(&results[self.outputs.len()..]) {
            if let [index] = culprit.values::<i64>()[..]
                && index != Check::NONE
            {
                let [least, end] = [&check.least, &check.end].map(|bound| Dim::int(bound.at(at)));
                return Err(Check::failure(&check.place, &Dim::int(index), &least, &end));
            }
        }
        let tensors = self.outputs.iter().zip(results).map(|((Type { dtype, shape }, place), data)| {
            let narrow = data.bytes().filter(|_| *place == Place::Host && *dtype != dtype.widened());
            let data = narrow.map(|wide| dtype.encode(dtype.widened().decode(wide)).into()).unwrap_or(data);
            Tensor { dtype: *dtype, shape: shape.iter().map(|size| size.at(at) as usize).collect(), data }
        });
        Ok(tensors.collect())
    }
}
