//! Finds a model's tensors, checks their shapes, and records which were read. One that is left over would have changed
//! the result.

use std::cell::{Cell, OnceCell};
use std::collections::HashSet;

use lanecast_base::{Result, bail, ensure, error, sort};
use lanecast_io::encoding::{Conversion, Encoding};
use lanecast_io::format::{TensorInfo, Tensors};
use lanecast_io::weight::Weight;
use lanecast_ir::{DType, Dim};

use crate::names::{self, Aliases};
use crate::{Value, gguf, with_graph};

/// Buffers that checkpoints have saved, though they follow from the configuration or serve only training.
const BUFFERS: [&str; 8] = [
    "inv_freq",
    "original_inv_freq",
    "cos_cached",
    "sin_cached",
    "attn_rot_embd",
    "position_ids",
    "token_type_ids",
    "num_batches_tracked",
];

/// Beside a weight, each of these would scale it, unless its model has read that for another use.
const SCALES: [&str; 3] = ["scale", "weight_scale", "weight_scale_inv"];

/// The tensors of a model, or of one part of it.
pub struct Weights {
    /// What they are of, for messages.
    kind: &'static str,
    /// Sorted by name, so that those of a module lie together.
    entries: Vec<NamedTensor>,
    is_gguf: bool,
}

struct NamedTensor {
    name: String,
    tensor: TensorInfo,
    is_read: Cell<bool>,
    /// What the model has asked for it by.
    path: OnceCell<String>,
}

impl Weights {
    pub fn new(kind: &'static str, tensors: Tensors, is_gguf: bool) -> Self {
        let entry = |(name, tensor)| NamedTensor { name, tensor, is_read: Cell::new(false), path: OnceCell::new() };
        let mut entries: Vec<_> = tensors.into_iter().map(entry).collect();
        sort::by(&mut entries, |a, b| a.name.cmp(&b.name));
        Self { kind, entries, is_gguf }
    }

    /// Keeps the tensors whose names start with one of `parts`, perhaps after `model.` or `thinker.`. Those names lose their first
    /// steps while these are among `wrappers`, in which checkpoints differ.
    pub fn part(kind: &'static str, all: &Tensors, is_gguf: bool, parts: &[&str], wrappers: &[&str]) -> Self {
        let is_own = |name: &str| {
            parts.contains(&names::first_step(name.trim_start_matches("thinker.").trim_start_matches("model.")).0)
        };
        let own = all.iter().filter(|(name, _)| is_own(name));
        let unwrapped = own.map(|(name, tensor)| {
            let steps: Vec<_> = name.split('.').skip_while(|step| wrappers.contains(step)).collect();
            (steps.join("."), tensor.clone())
        });
        Self::new(kind, unwrapped.collect(), is_gguf)
    }

    /// The scope of all of them.
    pub fn root(&self) -> Scope<'_> {
        let aliases = if self.is_gguf { vec![gguf::TENSORS] } else { Vec::new() };
        Scope { weights: self, path: String::new(), aliases, is_transposed: false }
    }

    /// Fails if a tensor was not read. `is_unused` tells, by their names in the file, those that published checkpoints
    /// carry for nothing.
    pub fn check_all_read(&self, is_unused: &dyn Fn(&str) -> bool) -> Result<()> {
        let is_buffer = |name: &str| BUFFERS.contains(&name.rsplit('.').next().unwrap_or(name));
        let unread = self.entries.iter().filter(|entry| !entry.is_read.get()).map(|entry| &entry.name);
        let unread: Vec<_> = unread.filter(|name| !is_buffer(name) && !is_unused(name)).collect();
        let Some(first) = unread.first() else { return Ok(()) };
        let others = if unread.len() > 1 { format!(" and {} more", unread.len() - 1) } else { String::new() };
        let kind = self.kind;
        bail!(
            UnsupportedArchitecture,
            "the {kind} model has no use for tensor {first}{others}, so its results would be wrong"
        )
    }

    /// A tower may have whole layers and heads that its model leaves out, but no part of one that it uses.
    pub fn check_used_blocks_read(&self) -> Result<()> {
        let read = self.entries.iter().filter(|entry| entry.is_read.get());
        let used: HashSet<_> = read.map(|entry| block_of(&entry.name)).collect();
        self.check_all_read(&|name| !used.contains(block_of(name)))
    }

    /// Each that has been read: what the model calls it, what the file does, and the tensor.
    pub fn all_read(&self) -> impl Iterator<Item = (&str, &str, &TensorInfo)> {
        self.entries.iter().filter_map(|entry| Some((&**entry.path.get()?, &*entry.name, &entry.tensor)))
    }

    fn get(&self, name: &str) -> Option<&NamedTensor> {
        self.starting_with(name).next().filter(|entry| entry.name == name)
    }

    fn starting_with<'s>(&'s self, start: &str) -> impl Iterator<Item = &'s NamedTensor> {
        let first = self.entries.partition_point(|entry| entry.name.as_str() < start);
        self.entries[first..].iter().take_while(move |entry| entry.name.starts_with(start))
    }
}

/// The layer that a tensor is in, or else its module.
fn block_of(name: &str) -> &str {
    let mut ends = name.match_indices('.').map(|(end, _)| end);
    let layer_end = ends.find(|&end| name[..end].rsplit('.').next().is_some_and(names::is_number));
    &name[..layer_end.or(name.rfind('.')).unwrap_or(name.len())]
}

/// The tensors under one path, such as `model.layers.3.self_attn`.
///
/// A name is found with or without a last step `weight`, since the formats differ in that.
#[derive(Clone)]
pub struct Scope<'a> {
    weights: &'a Weights,
    path: String,
    aliases: Vec<Aliases>,
    is_transposed: bool,
}

impl<'a> Scope<'a> {
    /// `name` may have several steps, or none.
    pub fn at(&self, name: &str) -> Self {
        Self { path: names::join(&self.path, name), ..self.clone() }
    }

    /// One of a list: `weights.at("layers").index(3)`.
    pub fn index(&self, index: usize) -> Self {
        self.at(&index.to_string())
    }

    /// With further spellings of names, which go before those that it has.
    pub fn aliased(mut self, aliases: Aliases) -> Self {
        self.aliases.extend((!aliases.is_empty()).then_some(aliases));
        self
    }

    /// Its matrices are stored as `[inputs, outputs]`, as GPT-2's are, except in GGUF, whose converter turns them.
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_gguf(), ..self }
    }

    pub(crate) fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// GGUF's converter changes the numbers of some tensors, and not only their names.
    pub fn is_gguf(&self) -> bool {
        self.weights.is_gguf
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// How long the list is that this scope names: one more than the highest number that follows its path.
    pub fn count(&self) -> usize {
        let last = self.spellings(&self.path).into_iter().find_map(|path| {
            let start = if path.is_empty() { path } else { path + "." };
            let index = |entry: &NamedTensor| names::first_step(&entry.name[start.len()..]).0.parse::<u16>().ok();
            self.weights.starting_with(&start).filter_map(index).max()
        });
        last.map_or(0, |last| usize::from(last) + 1)
    }

    /// The members of a list, as many as the file has. There is at least one, so that an empty list names what it lacks.
    pub fn list(&self, name: &str) -> Vec<Self> {
        let list = self.at(name);
        (0..list.count().max(1)).map(|index| list.index(index)).collect()
    }

    /// What the file calls a tensor, or most likely would.
    pub fn name(&self, name: &str) -> String {
        let usual = || names::spellings(&names::join(&self.path, name), &self.aliases, &|_| true).swap_remove(0);
        self.find(name).map_or_else(usual, |entry| entry.name.clone())
    }

    /// As it is in the file, outermost axis first. Asking does not count as reading.
    pub fn shape(&self, name: &str) -> Result<Vec<usize>> {
        let NamedTensor { name, tensor, .. } = self.require(name)?;
        let is_sound = tensor.shape.iter().all(|size| (1..=1 << 28).contains(size));
        ensure!(is_sound, InvalidModel, "{} has the shape {:?}", self.describe(name), tensor.shape);
        Ok(tensor.shape.iter().map(|&size| size as usize).collect())
    }

    /// The shape of a tensor of at most `N` axes. Those that it lacks come first, and are one.
    pub fn sizes<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let mut sizes = [1; N];
        self.fill_sizes(name, &mut sizes).map(|()| sizes)
    }

    fn fill_sizes(&self, name: &str, sizes: &mut [usize]) -> Result<()> {
        // The shape of a tensor that cannot be decoded may be that of its packed bytes.
        self.require(name)?.tensor.weight.clone()?;
        let shape = self.shape(name)?;
        let axes = sizes.len();
        let fits = shape.len() <= axes && shape.iter().all(|&size| size < 1 << 24);
        ensure!(fits, InvalidModel, "{} has the shape {shape:?}, not {axes} axes", self.describe(&self.name(name)));
        sizes[axes - shape.len()..].copy_from_slice(&shape);
        Ok(())
    }

    /// The outputs and inputs of a matrix, or of each in a stack.
    pub fn matrix_sizes(&self, name: &str) -> Result<[usize; 2]> {
        let [_, rows, cols] = self.sizes(name)?;
        Ok(if self.is_transposed { [cols, rows] } else { [rows, cols] })
    }

    /// A matrix `[outputs, inputs]`, or a stack `[count, outputs, inputs]`, in its own encoding.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        match *shape {
            [ref outer @ .., outputs, inputs] if self.is_transposed => {
                let stored = self.stored_matrix(name, &[outer, &[inputs, outputs]].concat())?;
                let quantized = || error!(UnsupportedWeightFormat, "tensor {} is not of floats", self.name(name));
                let turn = |first| stored.stored_rows(first..first + inputs)?.transpose().ok_or_else(quantized);
                let mut turned: Vec<_> = (0..stored.rows).step_by(inputs).map(turn).collect::<Result<_>>()?;
                Ok(if turned.len() == 1 { turned.swap_remove(0) } else { Weight::stack(turned) })
            }
            _ => self.stored_matrix(name, shape),
        }
    }

    fn stored_matrix(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let weight = self.shaped(name, shape)?;
        ensure!(shape.ends_with(&[weight.cols]), InvalidModel, "{} is transposed", self.describe(&self.name(name)));
        Ok(weight)
    }

    /// With rows of `width`, whatever its own shape, in its own encoding.
    pub fn rows(&self, name: &str, width: usize) -> Result<Weight> {
        let NamedTensor { name, tensor, .. } = self.read(name)?;
        let weight = tensor.weight.clone()?;
        let shape = &tensor.shape;
        let fits = (0..=shape.len()).any(|first| shape[first..].iter().product::<u64>() == width as u64);
        ensure!(fits, InvalidModel, "{} has the shape {shape:?}, not rows of {width}", self.describe(name));
        if weight.cols == width { Ok(weight) } else { weight.with_rows_of(width) }
    }

    /// As [`rows`](Self::rows), and turned if the scope's matrices are stored so.
    pub(crate) fn all_rows(&self, name: &str, width: usize) -> Result<Weight> {
        match self.is_transposed {
            true => self.matrix(name, &[self.matrix_sizes(name)?[0], width]),
            false => self.rows(name, width),
        }
    }

    /// `[rows, width]`, whatever its own shape, for formulas to read an element at a time.
    pub fn table(&self, name: &str, width: usize) -> Result<Value> {
        floats(self.rows(name, width)?)
    }

    /// As [`table`](Self::table), of integers.
    pub fn integers(&self, name: &str, width: usize) -> Result<Value> {
        let NamedTensor { name, tensor, .. } = self.read(name)?;
        let Some(table) = tensor.integers.clone().filter(|table| table.cols == width) else {
            return Err(error!(InvalidModel, "{} does not have rows of {width} integers", self.describe(name)));
        };
        let dtype = if table.encoding == Encoding::Raw(8) { DType::I64 } else { DType::I32 };
        with_graph(|graph| graph.matrix(table, dtype))
    }

    /// A tensor of this shape, for formulas to read an element at a time.
    pub fn constant(&self, name: &str, shape: &[usize]) -> Result<Value> {
        floats(self.shaped(name, shape)?)?.reshape(&Vec::from_iter(shape.iter().map(|&size| Dim::from(size))))
    }

    /// As [`constant`](Self::constant), if the file has it.
    pub fn optional(&self, name: &str, shape: &[usize]) -> Result<Option<Value>> {
        self.has(name).then(|| self.constant(name, shape)).transpose()
    }

    /// Counts a tensor, or all of a module's, as read: published checkpoints carry them unused.
    pub fn ignore(&self, name: &str) {
        for path in self.spellings(&names::join(&self.path, name)) {
            let is_inside = |entry: &&NamedTensor| names::first_step(&entry.name[path.len()..]).0.is_empty();
            self.weights.starting_with(&path).filter(is_inside).for_each(|entry| entry.is_read.set(true));
        }
    }

    /// The formats differ in their axes of one, so those do not count.
    fn shaped(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let NamedTensor { name, tensor, .. } = self.read(name)?;
        let stem = name.strip_suffix(".weight").unwrap_or(name);
        let is_scaled =
            SCALES.iter().any(|scale| self.weights.get(&names::join(stem, scale)).is_some_and(|it| !it.is_read.get()));
        ensure!(!is_scaled, UnsupportedWeightFormat, "tensor {name} has a scale of its own");
        let weight = tensor.weight.clone()?;
        let own = &tensor.shape;
        let wanted = shape.iter().map(|&size| size as u64).filter(|&size| size != 1);
        let fits = own.iter().copied().filter(|&size| size != 1).eq(wanted);
        ensure!(
            fits,
            InvalidModel,
            "{} has the shape {own:?}, but the configuration needs {shape:?}",
            self.describe(name)
        );
        Ok(weight)
    }

    fn read(&self, name: &str) -> Result<&'a NamedTensor> {
        let entry = self.require(name)?;
        entry.is_read.set(true);
        entry.path.get_or_init(|| names::join(&self.path, name));
        Ok(entry)
    }

    fn require(&self, name: &str) -> Result<&'a NamedTensor> {
        self.find(name).ok_or_else(|| error!(InvalidModel, "{} is missing", self.describe(&self.name(name))))
    }

    fn find(&self, name: &str) -> Option<&'a NamedTensor> {
        let exactly = |path: &str| self.spellings(path).iter().find_map(|name| self.weights.get(name));
        let path = names::join(&self.path, name);
        exactly(&path).or_else(|| match path.strip_suffix(".weight") {
            Some(bare) => exactly(bare),
            None => exactly(&names::join(&path, "weight")),
        })
    }

    /// Those that a name in the file may start with.
    fn spellings(&self, path: &str) -> Vec<String> {
        names::spellings(path, &self.aliases, &|start| self.weights.starting_with(start).next().is_some())
    }

    fn describe(&self, name: &str) -> String {
        format!("the {} tensor {name}", self.weights.kind)
    }
}

fn floats(weight: Weight) -> Result<Value> {
    let weight = if weight.encoding.is_float() { weight } else { weight.convert(Conversion::F32) };
    with_graph(|graph| graph.matrix(weight, DType::F32))
}

#[cfg(test)]
mod tests {
    use lanecast_io::weight::Span;

    use super::*;

    fn gguf(names: &[&str]) -> Weights {
        let weight = Weight::stored(&[2, 3], Encoding::F32, Span::of_bytes(vec![0; 24]));
        let tensor = TensorInfo { shape: vec![2, 3], weight, integers: None };
        Weights::new("test", names.iter().map(|&name| (name.into(), tensor.clone())).collect(), true)
    }

    #[test]
    fn a_tensor_is_found_and_missed_by_the_name_in_the_file() {
        let weights = gguf(&["blk.0.attn_q.weight", "blk.10.attn_q.weight", "blk_other.20.weight"]);
        let layers = weights.root().at("layers");
        assert_eq!(layers.count(), 11);
        assert!(layers.at("10.self_attn.q_proj").matrix("weight", &[2, 3]).is_ok());
        let message = layers.at("1.self_attn.q_proj").matrix("weight", &[2, 3]).unwrap_err().message.clone();
        assert_eq!(message, "the test tensor blk.1.attn_q.weight is missing");
    }

    #[test]
    fn ignoring_a_module_leaves_those_whose_names_only_start_alike() {
        let weights = gguf(&["blk.1.attn_q.weight", "blk.10.attn_q.weight"]);
        weights.root().ignore("layers.1");
        assert!(weights.root().has("layers.10.self_attn.q_proj"));
        assert!(weights.check_all_read(&|_| false).unwrap_err().message.contains("tensor blk.10.attn_q.weight, so"));
        weights.root().ignore("layers.10.self_attn.q_proj");
        assert!(weights.check_all_read(&|_| false).is_ok());
    }
}
