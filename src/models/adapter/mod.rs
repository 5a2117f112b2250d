//! LoRA adapters: <https://arxiv.org/abs/2106.09685>. One adds `scale * B A` to the matrices of some linear layers.

mod files;
mod gguf;
mod peft;

use std::ops::Range;
use std::rc::Rc;

pub use files::AdapterFiles;
use lanecast_base::{Result, bail, ensure, sort};
use lanecast_io::encoding::Encoding;
use lanecast_io::format::{TensorInfo, Tensors};
use lanecast_io::weight::{Run, Span, Weight};
pub use peft::WEIGHTS_FILE;

use crate::decoder::Naming;
use crate::{Linear, Linears};

/// A larger one is no cheaper than a whole matrix.
pub const MAX_RANK: usize = 1024;

/// For one model. Rows and columns are in the order of that model's file.
#[derive(Default)]
pub struct Adapter {
    pub updates: Vec<Update>,
    /// Each update's A, `[rank, inputs]`, and then its B transposed, `[rank, outputs]`.
    pub values: Vec<f32>,
}

/// What is added to one linear layer.
pub struct Update {
    pub linear: Rc<Linear>,
    pub rank: usize,
    pub scale: f32,
    start: usize,
}

/// A matrix as PEFT stores it.
pub struct PeftMatrix {
    pub name: String,
    pub shape: [usize; 2],
    /// Of each of its elements, among the adapter's values.
    pub places: Vec<usize>,
}

impl Update {
    /// Where its A and its B are among the values.
    pub fn ranges(&self) -> [Range<usize>; 2] {
        let middle = self.start + self.rank * self.linear.inputs();
        [self.start..middle, middle..middle + self.rank * self.linear.outputs()]
    }

    /// Where a matmul's weight has outputs of its layer.
    pub fn runs_in(&self, weight: &Weight) -> Vec<Run> {
        let firsts = self.linear.parts.iter().scan(0, |end, part| Some(std::mem::replace(end, *end + part.rows)));
        let runs = self.linear.parts.iter().zip(firsts).flat_map(|(part, first)| {
            weight.runs_of(part).into_iter().map(move |run| Run { from: first + run.from, ..run })
        });
        runs.collect()
    }

    /// The place of each element of a file's A, `[ranks, inputs]`, and of its B, `[outputs, ranks]`.
    fn places(&self, naming: Naming, ranks: Range<usize>, outputs: Range<usize>) -> [Vec<usize>; 2] {
        let [a, b] = self.ranges().map(|range| range.start);
        let [cols, rows] = &self.linear.places_from(naming);
        let of_a = ranks.clone().flat_map(|rank| cols.iter().map(move |col| a + rank * cols.len() + col));
        let of_b = rows[outputs].iter().flat_map(|row| ranks.clone().map(move |rank| b + rank * rows.len() + row));
        [of_a.collect(), of_b.collect()]
    }

    pub fn peft_matrices(&self) -> [PeftMatrix; 2] {
        let Self { linear, rank, .. } = self;
        let [a, b] = self.places(Naming::Transformers, 0..*rank, 0..linear.outputs());
        [(0, [*rank, linear.inputs()], a), (1, [linear.outputs(), *rank], b)].map(|(side, shape, places)| PeftMatrix {
            name: format!("{}{}{}", peft::WRAPPER, linear.name, peft::SUFFIXES[side]),
            shape,
            places,
        })
    }
}

/// A file's two matrices for one module.
struct Factors<'a> {
    module: &'a str,
    matrices: [&'a TensorInfo; 2],
    rank: usize,
}

impl Adapter {
    /// As PEFT starts one: A is drawn by `uniform`, from -1 to 1, and B is zero. Its alpha is twice its rank.
    pub fn new(linears: &Linears, rank: usize, mut uniform: impl FnMut() -> f32) -> Self {
        let mut adapter = Self::default();
        for linear in linears.all.iter().filter(|linear| linear.is_usual) {
            let [a, _] = adapter.push(linear, rank, 2.0).ranges();
            adapter.values[a].fill_with(|| uniform() / (linear.inputs() as f32).sqrt());
        }
        adapter
    }

    fn push(&mut self, linear: &Rc<Linear>, rank: usize, scale: f32) -> &Update {
        let start = self.values.len();
        self.values.resize(start + rank * (linear.inputs() + linear.outputs()), 0.0);
        self.updates.push_mut(Update { linear: linear.clone(), rank, scale, start })
    }

    /// The two matrices whose product is the update of a matmul's whole weight. The layers that it joins each have
    /// their own rows of the first, and their own columns of the second.
    pub fn factors(&self, weight: &Weight) -> Option<[Weight; 2]> {
        let updates = self.updates.iter().map(|update| (update, update.runs_in(weight)));
        let updates: Vec<_> = updates.filter(|(_, runs)| !runs.is_empty()).collect();
        let ranks: usize = updates.iter().map(|(update, _)| update.rank).sum();
        let mut down = Vec::new();
        let mut up = vec![0.0; weight.rows * ranks];
        for (update, runs) in updates {
            let [a, b] = update.ranges().map(|range| &self.values[range]);
            for (rank, outputs) in (down.len() / weight.cols..).zip(b.chunks(update.linear.outputs())) {
                for &Run { first, step, count, from } in &runs {
                    (0..count)
                        .for_each(|row| up[(first + row * step) * ranks + rank] = update.scale * outputs[from + row]);
                }
            }
            down.extend(a);
        }
        let matrix = |values: Vec<f32>, shape: [usize; 2]| {
            Weight::stored(
                &shape.map(|size| size as u64),
                Encoding::F32,
                Span::of_bytes(bytemuck::pod_collect_to_vec(&values)),
            )
            .ok()
        };
        Some([matrix(down, [ranks, weight.cols])?, matrix(up, [weight.rows, ranks])?])
    }

    /// `suffixes` follow a module's name in those of its A and its B. `scale` gets that name, and the rank.
    async fn read(
        linears: &Linears,
        naming: Naming,
        (tensors, suffixes): (&Tensors, [&str; 2]),
        scale: &dyn Fn(&str, usize) -> f32,
    ) -> Result<Self> {
        let mut unused = paired(tensors, suffixes)?;
        let mut adapter = Self::default();
        for linear in &linears.all {
            let outputs = |factors: &Factors| linear.outputs_called(factors.module, naming);
            let own: Vec<_> = unused.extract_if(.., |factors| outputs(factors).is_some()).collect();
            let Some(&Factors { module, rank, .. }) = own.first() else { continue };
            for factors in &own {
                let shapes = factors.matrices.map(|tensor| &tensor.shape[..]);
                let [rows, cols] = [outputs(factors).unwrap_or_default().len(), linear.inputs()];
                ensure!(
                    shapes == [[rank as u64, cols as u64], [rows as u64, rank as u64]],
                    InvalidArgument,
                    "it is for another model: {} has matrices of {shapes:?}, and this model's has {cols} inputs and {rows} outputs",
                    factors.module
                );
            }
            adapter.push(linear, rank * own.len(), scale(module, rank));
            for (index, factors) in own.iter().enumerate() {
                let update = &adapter.updates[adapter.updates.len() - 1];
                let places =
                    update.places(naming, index * rank..(index + 1) * rank, outputs(factors).unwrap_or_default());
                for (tensor, places) in factors.matrices.into_iter().zip(places) {
                    places
                        .into_iter()
                        .zip(floats(tensor).await?)
                        .for_each(|(place, value)| adapter.values[place] = value);
                }
            }
        }
        // Training on text leaves the B of a vision encoder's layers at zero, so those change nothing.
        for Factors { module, matrices: [_, b], .. } in unused {
            ensure!(
                floats(b).await?.iter().all(|&value| value == 0.0),
                InvalidArgument,
                "it adapts {module}, which is no plain linear layer of this model's decoder"
            );
        }
        ensure!(!adapter.updates.is_empty(), InvalidArgument, "it adapts no layer of this model");
        ensure!(
            adapter.values.iter().all(|value| value.is_finite()),
            InvalidModel,
            "it has values that are not finite"
        );
        Ok(adapter)
    }
}

/// By their modules' names. Any other tensor is refused, since it would have changed the result.
fn paired<'a>(tensors: &'a Tensors, suffixes: [&str; 2]) -> Result<Vec<Factors<'a>>> {
    let mut all = Vec::new();
    for name in sort::distinct(tensors.keys()) {
        let Some(module) = suffixes.iter().find_map(|suffix| name.strip_suffix(suffix)) else {
            bail!(
                UnsupportedArchitecture,
                "it has the tensor {name}, and only LoRA's A and B of linear layers are supported"
            );
        };
        let [Some(a), Some(b)] = suffixes.map(|suffix| tensors.get(&format!("{module}{suffix}"))) else {
            bail!(InvalidModel, "it has only one of the two matrices of {module}");
        };
        let rank = a.shape.first().map_or(0, |&rank| rank.min(u32::MAX.into()) as usize);
        ensure!(rank <= MAX_RANK, InvalidModel, "{module} has a rank of {rank}; the limit is {MAX_RANK}");
        all.extend(name.ends_with(suffixes[0]).then_some(Factors { module, matrices: [a, b], rank }));
    }
    Ok(all)
}

async fn floats(tensor: &TensorInfo) -> Result<Vec<f32>> {
    let weight = tensor.weight.clone()?;
    weight.floats(0..weight.rows).await
}
