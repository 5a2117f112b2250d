//! Makes any kernel serve all the sequences of a batch in one dispatch.
//!
//! A kernel is written for one sequence, whose sizes and offsets are the parameters `p`. Here those become an array
//! with an element for each sequence, and each workgroup finds out whose it is. The index is passed from function to
//! function: WGSL would not take a global variable for uniform, and so would refuse barriers in loops that depend on it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use lanecast_ir::Dim;

use super::builder::{ENTER, UNIFORM};
use super::{BufferId, Dispatch, wgsl};

/// A parameter that is an offset into a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub parameter: usize,
    pub buffer: BufferId,
    pub element_bytes: usize,
}

/// Each shader as it has been rewritten. Layers share a few of them.
pub type SlotShaders = HashMap<Rc<str>, Rc<str>>;

impl Dispatch {
    /// For up to `slots` sequences. `origin` gives the byte at which a sequence's part of a buffer starts.
    pub fn serve_slots(&mut self, slots: usize, origin: &dyn Fn(BufferId) -> Dim, shaders: &mut SlotShaders) {
        // A matmul of all the rows needs no more than the parameters of the first sequence, unless it writes caches.
        if self.parameters.takes_all_rows() && !self.source.contains("slot_of(") {
            return;
        }
        for &Origin { parameter, buffer, element_bytes } in &self.origins {
            let elements = origin(buffer).checked_div(&element_bytes.into()).unwrap_or_default();
            self.parameters.values[parameter].add(&elements);
        }
        self.parameters.slots = slots;
        self.source =
            shaders.entry(self.source.clone()).or_insert_with(|| rewritten(&self.source, slots).into()).clone();
    }
}

fn rewritten(source: &str, slots: usize) -> String {
    let uniform = "layer: u32 }\n@group(0) @binding(0) var<uniform> slots: array<Parameters, SLOTS>;\n";
    let source = source.replacen(ENTER, "", 1).replacen(UNIFORM, uniform, 1);
    let source = source.replacen(ONLY_SLOT, "", 1);
    let owner = if source.contains("slot_of(") { wgsl!("lib/slot_of") } else { "" };
    format!("{}const SLOTS = {slots}u;\n{}{owner}", with_slot_argument(&source), wgsl!("lib/entry_slots"))
}

/// What `lib/slot_of.wgsl` is to a kernel that serves one sequence.
pub(super) const ONLY_SLOT: &str = "fn slot_of(row: u32) -> u32 { return 0u; }";

/// Gives each function but the entry point a first argument `slot`, by which it reads its parameters.
fn with_slot_argument(source: &str) -> String {
    // Each is a word, which may be empty, and the character after it.
    let pieces = || source.split_inclusive(|it: char| !(it.is_alphanumeric() || it == '_'));
    let defined = pieces().zip(pieces().skip(1)).filter(|&(before, name)| before == "fn " && name != "entry(");
    let functions: HashSet<&str> = defined.map(|(_, name)| name).collect();
    let mut result = String::new();
    let mut before = "";
    for piece in pieces() {
        result += if piece == "p." { "slots[slot]." } else { piece };
        if functions.contains(piece) {
            result += if before == "fn " { "slot: u32, " } else { "slot, " };
        }
        before = piece;
    }
    result
}

#[test]
fn functions_pass_the_slot_on() {
    let source = "fn top(i: u32) { step.x = min(top(i), p.top); } fn entry() { top(0); }";
    let wanted =
        "fn top(slot: u32, i: u32) { step.x = min(top(slot, i), slots[slot].top); } fn entry() { top(slot, 0); }";
    assert_eq!(with_slot_argument(source), wanted);
}
