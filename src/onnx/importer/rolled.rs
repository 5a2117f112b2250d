//! Imports a loop's body once, where that is the same in every trip.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Op, Reducer, Value};

use super::{GraphFrame, Importer};
use crate::call::{LoopFlow, Operand, Repeated, Trip};

/// Up to this many trips are better unrolled, since what follows from a trip's number is then folded.
const FEW_TRIPS: usize = 8;

impl<'a> Importer<'a> {
    /// `None` if it must be unrolled: its condition or its shapes change, or it has random numbers, doubles or a loop.
    pub(super) async fn rolled(&mut self, repeat: &LoopFlow<'a>, frame: GraphFrame<'_, 'a>) -> Option<Repeated> {
        if self.is_rolling || !(FEW_TRIPS + 1..=i32::MAX as usize).contains(&repeat.trips) {
            return None;
        }
        let evaluator = self.evaluator.take();
        let [checks, flags, loops] = [self.shared.checks.len(), self.shared.flags.len(), self.loops.len()];
        self.is_rolling = true;
        let rolled = self.roll(repeat, frame).await.ok().filter(|_| self.shared.flags.len() == flags);
        self.is_rolling = false;
        self.evaluator = evaluator;
        if rolled.is_none() {
            self.shared.checks.truncate(checks);
            self.shared.flags.truncate(flags);
            self.loops.truncate(loops);
        }
        rolled
    }

    async fn roll(&mut self, repeat: &LoopFlow<'a>, frame: GraphFrame<'_, 'a>) -> Result<Repeated> {
        let graph = &mut self.shared.graph;
        let initial = repeat.carried.iter().map(|operand| operand.clone().value(graph)).collect::<Result<Vec<_>>>()?;
        let first_node = graph.nodes().len();
        let first_check = self.shared.checks.len();
        let own = graph.begin_loop(&initial)?;
        let carried = own.carried().iter().map(|&value| value.into()).collect();
        let (goes_on, next, collected) = self.trip(repeat, carried, Trip::Counted(own.trip()), frame).await?;
        ensure!(self.holds(goes_on).await?, UnsupportedOp, "it ends early");

        let graph = &mut self.shared.graph;
        let values = next.iter().chain(&collected).map(|operand| operand.clone().value(graph));
        let mut values = values.collect::<Result<Vec<_>>>()?;
        let is_plain = |node: usize| {
            let own = &graph.nodes()[node];
            !own.differs_by_run()
                && !matches!(*own.op, Op::Repeat { .. })
                && !graph.needs_doubles(Value { node, port: 0 })
        };
        ensure!((first_node..graph.nodes().len()).all(is_plain), UnsupportedOp, "its body is not plain");
        let checks = &mut self.shared.checks[first_check..];
        values.extend(checks.iter().map(|check| check.culprit));
        let (next, stacked) = values.split_at(next.len());
        let mut results = graph.end_loop(own, repeat.trips.into(), next, stacked)?;
        let mut stacks = results.split_off(next.len());
        for (check, culprits) in checks.iter_mut().zip(stacks.split_off(collected.len())) {
            check.culprit = graph.reduce(Reducer::Max, DType::I64, [&[], &[Dim::from(repeat.trips)]], culprits)?;
        }
        Ok(Repeated { carried: results.into_iter().map(Operand::Value).collect(), stacks, ..Repeated::default() })
    }
}
