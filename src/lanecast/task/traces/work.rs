//! Refuses the ops that would never end. Their work can be far more than their tensors hold.

use lanecast_base::{Result, ensure};
use lanecast_ir::{Bindings, Dim, Graph, Op};

const MAX_TERMS: i64 = 1 << 36;
const MAX_SCORES: i64 = 1 << 40;
const MAX_TAPS: i64 = 1 << 22;
/// Of a loop, its trips times the nodes of its body. Of a recurrent layer, its steps.
const MAX_REPEATED: i64 = 1 << 24;
const MAX_MULTIPLICATIONS: i64 = 1 << 44;

pub fn check(graph: &Graph, at: Bindings) -> Result<()> {
    let count = |shape: &[Dim]| Dim::product(shape).at(at);
    let loops = graph.loops();
    let mut trips = 1;
    let mut body = 0;
    // Backwards, so that a loop's trips are known before its body.
    for index in graph.order().into_iter().rev() {
        let node = &graph.nodes()[index];
        (trips, body) = match &*node.op {
            Op::Repeat { trips, .. } => (trips.at(at), 0),
            _ if loops[index].is_some() => (trips, body + 1),
            _ => (1, 0),
        };
        ensure!(
            trips.saturating_mul(body) <= MAX_REPEATED,
            OutOfMemory,
            "a loop of {trips} trips runs more nodes than the limit of {MAX_REPEATED}"
        );
        let result = &node.outputs[0];
        let limit = |work: i64, most: i64, what: &str| {
            ensure!(
                work.saturating_mul(trips) <= most,
                OutOfMemory,
                "a tensor of {result:?} takes more {what} than the limit of {most}"
            );
            Ok(())
        };
        let second = || graph.shape(node.inputs[1]);
        match &*node.op {
            Op::Reduce { over, .. } => limit(count(&result.shape).saturating_mul(count(over)), MAX_TERMS, "terms")?,
            Op::Attention(_) => {
                limit(count(&result.shape[..3]).saturating_mul(second()[2].at(at)), MAX_SCORES, "attention scores")?;
            }
            Op::Conv(_) => {
                limit(count(&second()[2..]), MAX_TAPS, "taps in a kernel")?;
                let multiplications = count(&result.shape).saturating_mul(count(&second()[1..]));
                limit(multiplications, MAX_MULTIPLICATIONS, "multiplications")?;
            }
            Op::Recurrence(_) => {
                limit(result.shape[0].at(at), MAX_REPEATED, "steps")?;
                limit(count(&result.shape).saturating_mul(second()[2].at(at)), MAX_MULTIPLICATIONS, "multiplications")?;
            }
            _ => {}
        }
    }
    Ok(())
}
