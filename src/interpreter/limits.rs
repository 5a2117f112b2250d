//! What the interpreter refuses to hold. A failed allocation cannot be caught, and a few bytes of a file can ask for
//! any.

use lanecast_base::{Result, ensure};
use lanecast_ir::{Bindings, DType, Dim, Graph, Op, Type};

const MAX_ELEMENTS: i64 = if cfg!(target_arch = "wasm32") { 1 << 27 } else { 1 << 29 };

/// Of all the values that wait for a reader at one time.
const MAX_LIVE_BYTES: i64 = if cfg!(target_arch = "wasm32") { 3 << 30 } else { 1 << 34 };

/// Less is not worth asking the allocator about.
const SMALL_BYTES: i64 = 1 << 24;

fn count(ty: &Type, at: Bindings) -> i64 {
    Dim::product(&ty.shape).at(at)
}

fn bytes(ty: &Type, at: Bindings) -> i64 {
    count(ty, at).saturating_mul(if ty.dtype.widened() == DType::F32 { 4 } else { 8 })
}

/// Before any of a graph is computed. `last_use` has each node's last reader.
pub fn check_graph(graph: &Graph, last_use: &[usize], at: Bindings) -> Result<()> {
    // A decoder's steps are cut to size, and are too short to spend this on.
    if !graph.updates.is_empty() {
        return Ok(());
    }
    let mut live = 0i64;
    let mut freed = vec![0; last_use.len()];
    for (index, node) in graph.nodes().iter().enumerate() {
        if !matches!(*node.op, Op::Constant { .. }) {
            let own = bytes(&node.outputs[0], at);
            live = live.saturating_add(own);
            ensure!(
                live <= MAX_LIVE_BYTES,
                OutOfMemory,
                "the graph holds {live} bytes of tensors at once, and the cpu backend holds {MAX_LIVE_BYTES}"
            );
            if let Some(freed) = freed.get_mut(last_use[index]) {
                *freed += own;
            }
        }
        live -= freed[index];
    }
    Ok(())
}

/// Before an op makes a tensor of `ty`, whose sizes these are.
pub fn check_size(ty: &Type, shape: &[usize]) -> Result<()> {
    let count = shape.iter().fold(1, |count, &size| (size as i64).saturating_mul(count));
    ensure!(count <= MAX_ELEMENTS, OutOfMemory, "a tensor of {ty:?} is too large for the cpu backend");
    Ok(())
}

/// The same for an op of the interpreter.
pub fn check_op(op: &Op, ty: &Type, at: Bindings) -> Result<()> {
    check_size(ty, &[count(ty, at).clamp(0, i32::MAX.into()) as usize])?;
    // An op works on copies, and these on wider ones.
    let needed = bytes(ty, at) * if matches!(op, Op::Scatter(_) | Op::Sort { .. } | Op::Conv(_)) { 6 } else { 3 };
    ensure!(needed < SMALL_BYTES || can_allocate(needed), OutOfMemory, "there is no memory for a tensor of {ty:?}");
    Ok(())
}

fn can_allocate(bytes: i64) -> bool {
    let mut room = Vec::<u8>::new();
    let reserved = room.try_reserve_exact(bytes.try_into().unwrap_or(usize::MAX));
    std::hint::black_box(room);
    reserved.is_ok()
}
