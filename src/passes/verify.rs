//! What must hold of a whole graph. `Graph::add` has checked each node on its own.

use super::sweep::Users;
use crate::error::{Result, ensure};
use crate::graph::{Dim, Graph, Op, TOKEN_AXIS, Value};

pub fn verify(graph: &Graph) -> Result<()> {
    let users = Users::new(graph);
    for (node, definition) in graph.nodes().iter().enumerate() {
        let Op::State { index, ty, .. } = &definition.op else { continue };
        let mut grown = ty.shape.clone();
        grown[TOKEN_AXIS] = Dim::total();
        let next = graph.updates.get(*index).map(|&update| graph.shape(update));
        ensure!(next == Some(&grown), InvalidModel, "state {index} must grow to {grown:?}, but becomes {next:?}");

        let writes = |user: &&Option<Value>| {
            user.is_some_and(|user| matches!(graph.op(user), Op::Append | Op::RopeAppend { .. }))
        };
        let writers = users.of(Value { node, port: 0 }).iter().filter(writes).count();
        ensure!(writers <= 1, Internal, "state {index} is written in place {writers} times");
    }
    Ok(())
}
