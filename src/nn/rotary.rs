//! Rotary position embedding (RoPE): <https://arxiv.org/abs/2104.09864>

use lanecast_base::{Result, ensure};
use lanecast_io::weight::Weight;
use lanecast_ir::{AttentionForm, DType, Dim, Expr, Math, Op, Rope, Symbol, dims};

use crate::{Value, concat, numbers, op, tabulate, with_graph};

/// The most cosines in a table with a row for each position. A larger one costs more to make and to hold than the
/// dispatch that does without it.
const MAX_PLAIN_TABLE: usize = 1 << 21;

/// How fast each pair of a head's columns turns.
pub struct Rotary {
    /// The angle per position, for each rotated pair.
    pub(crate) frequencies: Vec<f32>,
    /// LongRoPE's, for a sequence of more than `original` tokens.
    pub(crate) long: Option<Vec<f32>>,
    /// Of the cosines and sines.
    pub(crate) amplitude: f32,
    /// What latent attention multiplies its scores by under YaRN.
    pub score_factor: f32,
    /// The context before it was stretched.
    pub(crate) original: usize,
    /// Queries grow by this times the logarithm of how many such contexts have begun.
    pub(crate) temperature: f32,
    /// For M-RoPE, how many pairs turn with time, with height and with width, if the file says.
    pub sections: Option<[usize; 3]>,
}

/// Where a decoder's tokens are, beside their index in the sequence.
pub struct StepPositions<'a> {
    /// No position is further.
    pub context: usize,
    /// What to add to the index of token `Expr::index(1)` for pair `Expr::index(2)`.
    pub shift: Option<Expr>,
    /// Gives one if the sequence has more than so many tokens, else zero.
    pub is_longer_than: &'a dyn Fn(usize) -> Result<Value>,
}

/// What the heads of some tokens are rotated by.
#[derive(Clone)]
pub struct Angles {
    cos: Value,
    sin: Value,
    form: Rope,
    /// The factor of each query of `[batch, heads, tokens, width]`, unless it is one throughout.
    pub(crate) temperature: Option<Expr>,
}

impl Rotary {
    /// Without scaling, for whole heads of `width`.
    pub fn plain(base: f64, width: usize) -> Result<Self> {
        ensure!((2..=AttentionForm::MAX_WIDTH).contains(&width), InvalidModel, "heads of {width} cannot be rotated");
        let frequencies = plain_frequencies(base, width).into_iter().map(|frequency| frequency as f32).collect();
        Ok(Self {
            frequencies,
            long: None,
            amplitude: 1.0,
            score_factor: 1.0,
            original: usize::MAX,
            temperature: 0.0,
            sections: None,
        })
    }

    pub fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    /// Of `count` positions from `first` on, out of a table of `positions`.
    pub fn range(&self, positions: usize, first: &Dim, count: &Dim) -> Result<Angles> {
        let [cos, sin] = self.tables(positions)?;
        Ok(Angles::new(cos.slice(0, first, count)?, sin.slice(0, first, count)?))
    }

    /// Of the first `count` positions, where that may vary. Past the table's `positions`, the last repeats.
    pub fn up_to(&self, positions: usize, count: &Dim) -> Result<Angles> {
        let rows = |table: Value| tabulate(DType::F32, &dims![count, self.pairs()], table.at(Expr::position(2)));
        let [cos, sin] = self.tables(positions)?;
        Ok(Angles::new(rows(cos)?, rows(sin)?))
    }

    /// Of the tokens of a decoder's step.
    pub fn step(&self, positions: &StepPositions) -> Result<Angles> {
        let is_stretched = positions.context > self.original;
        let long = self.long.as_ref().filter(|_| is_stretched);
        let is_large = positions.context.saturating_mul(self.pairs()) > MAX_PLAIN_TABLE;
        let mut angles = match long.is_some() || positions.shift.is_some() || is_large {
            true => self.added_angles(positions, long)?,
            false => {
                let [cos, sin] = self.tables(positions.context)?;
                Angles::new(cos.at_positions()?, sin.at_positions()?)
            }
        };
        if is_stretched && self.temperature != 0.0 {
            let passed = (Expr::index(2) + Dim::from(Symbol::Past)) / self.original as i32;
            angles.temperature = Some(passed.cast(DType::F32).log1p() * self.temperature + 1.0);
        }
        Ok(angles)
    }

    fn tables(&self, positions: usize) -> Result<[Value; 2]> {
        let [cos, sin] = Weight::rotary_tables(&self.frequencies, self.amplitude, positions);
        Ok([table(cos)?, table(sin)?])
    }

    /// A position is a multiple of `step` and a rest. Each has a short table, and their angles are added.
    fn added_angles(&self, positions: &StepPositions, long: Option<&Vec<f32>>) -> Result<Angles> {
        let step = (positions.context.isqrt() + 1).next_power_of_two();
        let parts = [&self.frequencies].into_iter().chain(long).flat_map(|fine| {
            let coarse: Vec<_> = fine.iter().map(|frequency| frequency * step as f32).collect();
            [Weight::rotary_tables(&coarse, self.amplitude, step), Weight::rotary_tables(fine, 1.0, step)].concat()
        });
        let table = table(Weight::stack(parts.collect()))?;
        let first = if long.is_some() { (positions.is_longer_than)(self.original)?.expr() * 4 } else { 0.into() };

        let step = step as i32;
        let index = Expr::index(1) + Dim::from(Symbol::Past);
        let position = positions.shift.iter().fold(index, |index, shift| index + shift);
        let rows = [&position / step, &position / step, &position % step, &position % step];
        let [cos_a, sin_a, cos_b, sin_b] =
            std::array::from_fn(|part| table.at([(&first + part as i32) * step + &rows[part], Expr::index(2)]));
        let waves = Expr::index(0).select(&sin_a * &cos_b + &cos_a * &sin_b, cos_a * cos_b - sin_a * sin_b);
        let both = tabulate(DType::F32, &dims![2, Symbol::New, self.pairs()], waves)?;
        Ok(Angles::new(both.pick(0, 0)?, both.pick(0, 1)?))
    }
}

pub(crate) fn plain_frequencies(base: f64, rotated: usize) -> Vec<f64> {
    (0..rotated / 2).map(|pair| base.powf(-2.0 * pair as f64 / rotated as f64)).collect()
}

fn table(weight: Weight) -> Result<Value> {
    with_graph(|graph| graph.matrix(weight, DType::F32))
}

impl Angles {
    /// From tables that broadcast to `[batch, tokens, pairs]`. A pair's columns are half the rotated width apart.
    pub fn new(cos: Value, sin: Value) -> Self {
        Self { cos, sin, form: Rope::by_pairs(false), temperature: None }
    }

    /// For a decoder's layer without positions. Turning by nothing keeps its cache writes in one dispatch.
    pub fn zero() -> Result<Self> {
        let number = |value: f32| numbers(DType::F32, &[1, 1], vec![value.into()]);
        Ok(Self::new(number(1.0)?, number(0.0)?))
    }

    /// Whether a pair's columns are neighbours.
    pub fn interleaved(self, is_interleaved: bool) -> Self {
        Self { form: Rope { interleaved: is_interleaved, ..self.form }, ..self }
    }

    /// Those that turn a head back.
    pub fn inverse(&self) -> Result<Self> {
        Ok(Self { sin: crate::map(-self.sin.expr())?, ..self.clone() })
    }

    /// These for the first column of each pair, and others for the `second`.
    pub fn beside(self, second: &Self) -> Result<Self> {
        let both = |first: Value, second| concat(&[first, second], first.rank() - 1);
        let form = Rope { per_column: true, ..self.form };
        Ok(Self { cos: both(self.cos, second.cos)?, sin: both(self.sin, second.sin)?, form, ..self })
    }

    /// `heads` are `[batch, heads, tokens, width]`.
    pub fn rotate(&self, heads: Value) -> Result<Value> {
        op(Op::Rope(self.form), &[heads, self.cos, self.sin])
    }
}
