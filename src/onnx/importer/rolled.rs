//! Imports a loop's body once for many trips, where that is the same in each.

use std::ops::Range;

use lanecast_base::{Result, ensure, error};
use lanecast_ir::{DType, Dim, Math, Op, Reducer, Scalar, Value};

use super::{CALL, GraphFrame, Importer};
use crate::call::{Check, LoopFlow, Operand, Repeated, Trip};

/// Up to this many trips are better unrolled, since what follows from a trip's number is then folded.
const FEW_TRIPS: usize = 8;

/// The end of a span whose condition has held so far.
const NEVER: i32 = i32::MAX;

struct Span {
    run: Repeated,
    /// After how many of its trips the condition failed, unless that cannot happen. The others changed nothing.
    end: Option<Value>,
}

impl<'a> Importer<'a> {
    /// The whole loop, if its trips are known.
    pub(super) async fn rolled(&mut self, repeat: &LoopFlow<'a>, frame: GraphFrame<'_, 'a>) -> Option<Repeated> {
        (FEW_TRIPS + 1..NEVER as usize).contains(&repeat.trips).then_some(())?;
        Some(self.span(repeat, &repeat.carried, 0..repeat.trips, false, frame).await?.run)
    }

    /// Ends the innermost loop, which has made `done` trips, with one readback for each span of trips. The spans grow,
    /// so there are few, and at most a fifth of the work is past the end. False if it must go on unrolled.
    pub(super) async fn in_spans(
        &mut self,
        repeat: &LoopFlow<'a>,
        mut done: usize,
        frame: GraphFrame<'_, 'a>,
    ) -> Result<bool> {
        let (own, unrolled) = (self.loops.len() - 1, done);
        while done < repeat.trips {
            let trips = done..repeat.trips.min(done + done / 4);
            let carried = self.loops[own].carried.clone();
            let Some(Span { run, end }) = self.span(repeat, &carried, trips.clone(), true, frame).await else {
                ensure!(done == unrolled, Internal, "its body has changed");
                return Ok(false);
            };
            self.spend(4 * CALL * trips.len())?;
            let graph = &mut self.shared.graph;
            let held = &mut self.loops[own];
            held.carried = run.carried;
            held.stack_collected(graph)?;
            held.append(graph, run.stacks)?;
            let Some(end) = end else {
                done = trips.end;
                continue;
            };
            let end = self.integer(end).await?.ok_or_else(|| error!(Internal, "a loop's end was misread"))?;
            if end != i64::from(NEVER) {
                for stack in &mut self.loops[own].stacks {
                    *stack = self.shared.graph.slice(*stack, 0, 0, done + end as usize)?;
                }
                break;
            }
            done = trips.end;
        }
        Ok(true)
    }

    /// `None` if it must be unrolled: its shapes change, or it has random numbers, doubles, a loop or a readback.
    async fn span(
        &mut self,
        repeat: &LoopFlow<'a>,
        carried: &[Operand],
        trips: Range<usize>,
        may_end: bool,
        frame: GraphFrame<'_, 'a>,
    ) -> Option<Span> {
        if self.is_rolling {
            return None;
        }
        let evaluator = self.evaluator.take();
        let [checks, flags, loops] = [self.shared.checks.len(), self.shared.flags.len(), self.loops.len()];
        self.is_rolling = true;
        let span = self.roll(repeat, carried, trips, may_end, frame).await;
        let span = span.ok().filter(|_| self.shared.flags.len() == flags);
        self.is_rolling = false;
        self.evaluator = evaluator;
        if span.is_none() {
            self.shared.checks.truncate(checks);
            self.shared.flags.truncate(flags);
            self.loops.truncate(loops);
        }
        span
    }

    async fn roll(
        &mut self,
        repeat: &LoopFlow<'a>,
        carried: &[Operand],
        trips: Range<usize>,
        may_end: bool,
        frame: GraphFrame<'_, 'a>,
    ) -> Result<Span> {
        let count = carried.len();
        let graph = &mut self.shared.graph;
        let mut initial = carried.iter().map(|operand| operand.clone().value(graph)).collect::<Result<Vec<_>>>()?;
        if may_end {
            initial.push(graph.numbers(DType::I32, &[], [Dim::int(NEVER.into())])?);
        }
        let first_node = graph.nodes().len();
        let first_check = self.shared.checks.len();
        let own = graph.begin_loop(&initial)?;
        let carried = own.carried()[..count].iter().map(|&value| value.into()).collect();
        let trip = graph.map(own.trip() + Dim::from(trips.start))?;
        let (goes_on, next, collected) = self.trip(repeat, carried, Trip::Counted(trip), frame).await?;

        let graph = &mut self.shared.graph;
        let mut values = |all: Vec<Operand>| all.into_iter().map(|it| it.value(graph)).collect::<Result<Vec<_>>>();
        let (mut next, mut stacked) = (values(next)?, values(collected)?);
        let condition = values(goes_on.into_iter().collect())?.pop();
        let always_holds = self.holds(condition.map(Operand::Value)).await.unwrap_or(false);
        ensure!(always_holds || may_end, UnsupportedOp, "it may end early");
        let graph = &mut self.shared.graph;
        let checks = &mut self.shared.checks[first_check..];
        next.extend(&own.carried()[count..]);
        if let Some(condition) = condition.filter(|_| !always_holds) {
            let condition = graph.reshape(condition, &[])?;
            next[count] = graph.map_to(DType::I32, condition.select(NEVER, own.trip() + 1))?;
            let is_on = own.carried()[count].equals(NEVER);
            for (next, &carried) in next.iter_mut().zip(own.carried()) {
                ensure!(graph.ty(*next) == graph.ty(carried), UnsupportedOp, "its shapes change");
                *next = graph.map_to(graph.dtype(carried), is_on.select(*next, carried))?;
            }
            for check in checks.iter_mut() {
                check.culprit = graph.map_to(DType::I64, is_on.select(check.culprit, Scalar::Int(Check::NONE)))?;
            }
        }
        let is_plain = |node: usize| {
            let own = &graph.nodes()[node];
            !own.differs_by_run()
                && !matches!(*own.op, Op::Repeat { .. })
                && !graph.needs_doubles(Value { node, port: 0 })
        };
        ensure!((first_node..graph.nodes().len()).all(is_plain), UnsupportedOp, "its body is not plain");

        let outputs = stacked.len();
        stacked.extend(checks.iter().map(|check| check.culprit));
        let mut results = graph.end_loop(own, trips.len().into(), &next, &stacked)?;
        let mut stacks = results.split_off(next.len());
        for (check, culprits) in checks.iter_mut().zip(stacks.split_off(outputs)) {
            check.culprit = graph.reduce(Reducer::Max, DType::I64, [&[], &[Dim::from(trips.len())]], culprits)?;
        }
        let end = results.split_off(count).pop().filter(|_| !always_holds);
        let carried = results.into_iter().map(Operand::Value).collect();
        Ok(Span { run: Repeated { carried, stacks, ..Repeated::default() }, end })
    }
}
