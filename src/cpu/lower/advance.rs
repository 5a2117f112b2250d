//! Takes a decoder's plan on to another position. Planning a whole step anew would cost a small model a fifth of its
//! time, so only the nodes that the position reaches are lowered again, into the blocks that they had.

use std::ops::Range;

use lanecast_base::Result;
use lanecast_ir::Op;

use super::{Ending, Planner};
use crate::plan::Action;

/// A node's share of a plan's actions, and of the blocks that it has taken.
#[derive(Clone)]
pub struct Share {
    pub actions: Range<usize>,
    pub blocks: Range<usize>,
}

impl Planner<'_> {
    /// False if a node no longer fits its share. The plan is then spoilt.
    pub(super) fn advance(&mut self) -> Result<bool> {
        let model = self.model;
        let mut actions = std::mem::take(&mut self.plan.actions);
        // They outlive the new ones' making, so that no new one has an old one's address.
        let _literals = std::mem::take(&mut self.plan.literals);
        self.plan.inputs.clear();
        self.plan.endings = vec![Ending::default()];
        let mut has_moved = vec![false; model.nodes.len()];
        for (turn, &index) in model.order.iter().enumerate() {
            let node = &model.graph.nodes()[index];
            let is_steady = model.nodes[index].is_steady && !node.inputs.iter().any(|input| has_moved[input.node]);
            if is_steady || self.is_skipped(index) {
                continue;
            }
            self.node = index;
            let Some(outputs) = self.again(turn, &mut actions, |own| own.lower(node, None))? else { return Ok(false) };
            let placed = self.placed(node, outputs);
            let before = &mut self.plan.values[0][index];
            if !placed.iter().map(|(_, block)| block).eq(before.iter().map(|(_, block)| block)) {
                return Ok(false);
            }
            has_moved[index] = placed != *before || matches!(*node.op, Op::State { .. });
            *before = placed;
        }
        let fits = self.again(model.order.len(), &mut actions, Self::end)?.is_some();
        self.plan.actions = actions;
        Ok(fits)
    }

    /// Puts what `lower` plans in the place of that turn's actions.
    fn again<T>(
        &mut self,
        turn: usize,
        actions: &mut [Action],
        lower: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let share = self.plan.shares[turn].clone();
        let blocks = self.plan.blocks.len();
        self.taken.clear();
        self.reused = share.blocks;
        let result = lower(self)?;
        if self.plan.blocks.len() > blocks || self.plan.actions.len() != share.actions.len() {
            return Ok(None);
        }
        actions[share.actions].swap_with_slice(&mut self.plan.actions);
        self.plan.actions.clear();
        Ok(Some(result))
    }
}
