//! A template comes with the model, so it must not be able to run for ever, or to fill the memory or the stack.

use minijinja::{Environment, State, Value};

use super::jinja::is_a;
use super::python::{Outcome, failure};

/// minijinja's price. An instruction costs one unit.
pub const BYTES_PER_FUEL: u64 = 64;
/// Of an expression: its brackets within each other, and its filters.
pub const MAX_TAG_DEPTH: usize = 32;
/// minijinja compiles a chain of operators, or of branches, by recursion.
pub const MAX_TAG_OPERATORS: usize = 500;
pub const MAX_BRANCHES: usize = 500;
/// The filters that `source::adapt` puts on what is assigned to a name, and to an attribute of a namespace.
pub const STORING: [&str; 2] = ["_stored", "_stored_in_namespace"];

const MAX_FUEL: u64 = 20_000_000;
const MAX_OWN_TEXT: usize = 1 << 20;
const MAX_GROWTH: usize = 8;
/// A request's JSON may be 128 levels deep. minijinja drops, prints and compares values by recursion.
const MAX_VALUE_DEPTH: usize = 160;
/// A macro's call counts as about five, and a loop as one.
const MAX_RECURSION: usize = 300;

pub fn add_to(environment: &mut Environment) {
    environment.set_recursion_limit(MAX_RECURSION);
    for (name, allows_namespace) in STORING.into_iter().zip([true, false]) {
        let stored = move |state: &State, value: Value| check(state, &value, 0, allows_namespace).map(|()| value);
        environment.add_filter(name, stored);
    }
}

/// For variables of so many bytes. Some templates look at every earlier message for each message.
pub fn fuel(bytes: usize, messages: usize) -> u64 {
    MAX_FUEL.min(500_000 + 16 * bytes as u64 + 16 * (messages as u64).pow(2))
}

/// Namespaces can change, so those within each other could form a chain or a ring after they were checked.
fn check(state: &State, value: &Value, depth: usize, allows_namespace: bool) -> Outcome<()> {
    let Some(object) = value.as_object() else { return Ok(()) };
    if depth == MAX_VALUE_DEPTH {
        return Err(failure(format!("a value is nested over {MAX_VALUE_DEPTH} levels deep")));
    } else if !allows_namespace && is_a(value, "::Namespace") {
        return Err(failure("a namespace cannot be stored in a namespace"));
    }
    for (key, item) in object.try_iter_pairs().into_iter().flatten() {
        state.consume_fuel(1)?;
        check(state, &key, depth + 1, allows_namespace)?;
        check(state, &item, depth + 1, allows_namespace)?;
    }
    Ok(())
}

/// Takes no more text than its limit.
pub struct Output {
    pub text: Vec<u8>,
    pub limit: usize,
}

impl Output {
    /// For variables of so many bytes.
    pub fn new(bytes: usize) -> Self {
        Self { text: Vec::new(), limit: bytes.saturating_mul(MAX_GROWTH).saturating_add(MAX_OWN_TEXT) }
    }
}

impl std::io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.text.write(&bytes[..bytes.len().min(self.limit - self.text.len())])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
