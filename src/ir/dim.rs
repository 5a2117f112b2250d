//! Sizes that may change between runs: polynomials over symbols, in a canonical form.
//!
//! Two sizes are equal in every run exactly when they compare equal here.

use std::fmt;
use std::ops::{Add, Mul, Sub};

use lanecast_base::sort;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Symbol {
    /// Tokens in this step: at least one.
    New,
    /// Tokens already in the cache.
    Past,
    /// How many of this step's later tokens a token sees, where an attention `sees_ahead`.
    Ahead,
    /// A size that an input leaves open: at least two. Zero and one broadcast differently, so they stay numbers.
    Free(usize),
    /// No size: it differs from run to run, and seeds the random ops.
    Run,
    /// The last tokens of this step whose logits are wanted: at least one, and at most `New`.
    Scored,
    /// The slot of this sequence. Only plans have this symbol and those after it.
    Slot,
    /// Where its tokens start in the KV caches, which all slots share.
    Base,
    /// The sequences that take a step together, and those of them that come before this one.
    Slots,
    SlotsBefore,
    /// Likewise for their new tokens.
    Rows,
    RowsBefore,
    /// The longest past among them.
    LongestPast,
}

impl Symbol {
    /// How many free symbols there are.
    pub const FREE: usize = Bindings::LEAST_FREE.len();
}

/// A value for each symbol.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bindings {
    pub new: usize,
    pub past: usize,
    pub ahead: usize,
    // A named constant for the length crashes rustc 1.95.
    pub free: [usize; 6],
    pub run: u32,
    pub scored: usize,
    pub slots: usize,
    /// Of a session's bounds: that its slots never share a step, so that it needs no kernels for batches.
    pub takes_turns: bool,
    pub seat: Seat,
}

/// Where a sequence is among the others. A session fills it in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Seat {
    pub slot: usize,
    pub base: usize,
    pub slots_before: usize,
    pub rows_before: usize,
    pub other_rows: usize,
    pub longest_past: usize,
}

impl Bindings {
    const LEAST_FREE: [usize; 6] = [2; _];

    pub fn step(new: usize, past: usize) -> Self {
        Self { new, past, scored: 1, ..Self::default() }
    }

    /// With each free size rounded up to a power of eight. A plan serves the sizes that have its own ceiling.
    pub fn ceiling(self) -> Self {
        let round = |size: usize| size.saturating_sub(1).checked_ilog(8).map_or(size, |n| 8usize.saturating_pow(n + 1));
        Self { free: self.free.map(round), ..self }
    }
}

/// A constant, and sorted products of symbols with their non-zero coefficients. Arithmetic
/// saturates, so an absurd size from a file ends as "too large" and never wraps.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Dim {
    constant: i64,
    products: Vec<(Vec<Symbol>, i64)>,
}

impl Dim {
    pub const ZERO: Self = Self::int(0);
    pub const ONE: Self = Self::int(1);

    pub const fn int(constant: i64) -> Self {
        Self { constant, products: Vec::new() }
    }

    /// The length of the sequence after this step.
    pub fn total() -> Self {
        Self::from(Symbol::Past) + Symbol::New
    }

    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Self>) -> Self {
        dims.into_iter().fold(Self::int(1), |product, dim| product * dim)
    }

    fn from_terms(terms: impl IntoIterator<Item = (Vec<Symbol>, i64)>) -> Self {
        let mut sum = Self::ZERO;
        terms.into_iter().for_each(|(symbols, coefficient)| sum.add_term(symbols, coefficient));
        sum.products.retain(|(_, coefficient)| *coefficient != 0);
        sum
    }

    fn add_term(&mut self, symbols: Vec<Symbol>, coefficient: i64) {
        if symbols.is_empty() {
            self.constant = self.constant.saturating_add(coefficient);
            return;
        }
        let symbols = if symbols.is_sorted() { symbols } else { sort::sorted(&symbols) };
        match self.products.binary_search_by(|(own, _)| own.cmp(&symbols)) {
            Ok(index) => self.products[index].1 = self.products[index].1.saturating_add(coefficient),
            Err(index) => self.products.insert(index, (symbols, coefficient)),
        }
    }

    fn terms(&self) -> impl DoubleEndedIterator<Item = (Vec<Symbol>, i64)> {
        let constant = (self.constant != 0).then_some((Vec::new(), self.constant));
        constant.into_iter().chain(self.products.iter().cloned())
    }

    pub fn as_int(&self) -> Option<i64> {
        self.products.is_empty().then_some(self.constant)
    }

    /// The size, if it is the same at every step.
    pub fn fixed(&self) -> Option<usize> {
        self.as_int()?.try_into().ok()
    }

    pub fn is(&self, value: i64) -> bool {
        self.as_int() == Some(value)
    }

    pub fn has(&self, symbol: Symbol) -> bool {
        self.products.iter().any(|(symbols, _)| symbols.contains(&symbol))
    }

    #[inline]
    pub fn at(&self, bindings: Bindings) -> i64 {
        if self.products.is_empty() { self.constant } else { self.with_symbols_at(&bindings) }
    }

    fn with_symbols_at(&self, bindings: &Bindings) -> i64 {
        let value = |symbol: &Symbol| match symbol {
            Symbol::New => bindings.new as i64,
            Symbol::Past => bindings.past as i64,
            Symbol::Free(index) => bindings.free[*index] as i64,
            Symbol::Ahead => bindings.ahead as i64,
            Symbol::Run => bindings.run.into(),
            Symbol::Scored => bindings.scored as i64,
            Symbol::Slot => bindings.seat.slot as i64,
            Symbol::Base => bindings.seat.base as i64,
            Symbol::Slots => bindings.slots as i64,
            Symbol::SlotsBefore => bindings.seat.slots_before as i64,
            Symbol::Rows => (bindings.new + bindings.seat.other_rows) as i64,
            Symbol::RowsBefore => bindings.seat.rows_before as i64,
            Symbol::LongestPast => bindings.past.max(bindings.seat.longest_past) as i64,
        };
        let terms = self
            .products
            .iter()
            .map(|(symbols, coefficient)| symbols.iter().map(value).fold(*coefficient, i64::saturating_mul));
        terms.fold(self.constant, i64::saturating_add)
    }

    /// The largest that it gets in a plan with these bounds.
    pub fn upper_bound(&self, bounds: Bindings) -> usize {
        self.at(bounds.ceiling()).max(self.at(bounds)).clamp(0, u32::MAX.into()) as usize
    }

    /// Whether it is provably at most `other` at every step.
    pub fn at_most(&self, other: &Self) -> bool {
        let least = Bindings { free: Bindings::LEAST_FREE, ..Bindings::step(1, 0) };
        let holds = |gap: &Self| gap.products.iter().all(|&(_, coefficient)| coefficient > 0) && gap.at(least) >= 0;
        let gap = other - self;
        match gap.has(Symbol::Scored) {
            // A gap that is linear in it is least at one of its ends.
            true => [Self::ONE, Symbol::New.into()].iter().all(|end| holds(&gap.with(Symbol::Scored, end))),
            false => holds(&gap),
        }
    }

    /// With `value` in place of a symbol.
    pub fn with(&self, symbol: Symbol, value: &Self) -> Self {
        let factor = |own: &Symbol| if *own == symbol { value.clone() } else { (*own).into() };
        self.map_terms(&|symbols, coefficient| {
            symbols.iter().fold(Self::int(coefficient), |all, own| all * factor(own))
        })
    }

    /// The sum of what `change` makes of each term, which it gets as symbols and a coefficient.
    pub fn map_terms(&self, change: &dyn Fn(&[Symbol], i64) -> Self) -> Self {
        self.terms().fold(Self::ZERO, |sum, (symbols, coefficient)| sum + change(&symbols, coefficient))
    }

    /// The most symbols in one of its products.
    pub fn degree(&self) -> usize {
        self.products.iter().map(|(symbols, _)| symbols.len()).max().unwrap_or(0)
    }

    pub fn is_multiple_of(&self, factor: i64) -> bool {
        self.terms().all(|(_, coefficient)| coefficient % factor == 0)
    }

    /// The exact quotient, if there is one.
    pub fn checked_div(&self, divisor: &Self) -> Option<Self> {
        let leading = |dim: &Self| dim.terms().max_by_key(|(symbols, _)| (symbols.len(), symbols.clone()));
        let (divisor_symbols, divisor_coefficient) = leading(divisor)?;
        let mut quotient = Self::ZERO;
        let mut rest = self.clone();
        while let Some((mut symbols, coefficient)) = leading(&rest) {
            for symbol in &divisor_symbols {
                symbols.remove(symbols.iter().position(|other| other == symbol)?);
            }
            (coefficient.checked_rem(divisor_coefficient)? == 0).then_some(())?;
            let term = Self::from_terms([(symbols, coefficient / divisor_coefficient)]);
            rest = rest - &term * divisor;
            quotient = quotient + term;
        }
        Some(quotient)
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::int(size.try_into().unwrap_or(i64::MAX))
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Self::from_terms([(vec![symbol], 1)])
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, $on_ints:ident, |$a:ident, $b:ident| $terms:expr) => {
        impl<T: Into<Dim>> $trait<T> for &Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                let ($a, $b) = (self, &other.into());
                match $a.as_int().zip($b.as_int()) {
                    Some((a, b)) => Dim::int(a.$on_ints(b)),
                    None => Dim::from_terms($terms),
                }
            }
        }

        impl<T: Into<Dim>> $trait<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                (&self).$method(other)
            }
        }
    };
}

operator!(Add, add, saturating_add, |a, b| a.terms().chain(b.terms()));
operator!(Sub, sub, saturating_sub, |a, b| a.terms().chain(b.terms().map(|(s, c)| (s, c.saturating_neg()))));
operator!(Mul, mul, saturating_mul, |a, b| a
    .terms()
    .flat_map(|(s, c)| b.terms().map(move |(t, d)| ([&s[..], &t].concat(), c.saturating_mul(d)))));

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |(symbols, coefficient): (Vec<Symbol>, i64)| {
            let number = (coefficient != 1 || symbols.is_empty()).then(|| coefficient.to_string());
            let names = symbols.iter().map(|symbol| format!("{symbol:?}").to_ascii_lowercase());
            number.into_iter().chain(names).collect::<Vec<_>>().join("*")
        };
        let sum = self.terms().rev().map(term).collect::<Vec<_>>().join("+").replace("+-", "-");
        f.write_str(if sum.is_empty() { "0" } else { &sum })
    }
}

/// `dims![1, heads, &tokens]`: a shape from sizes and symbols.
#[macro_export]
macro_rules! dims {
    ($($dim:expr),* $(,)?) => { Vec::<$crate::Dim>::from([$($crate::Dim::from($dim)),*]) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_sizes_have_one_form() {
        let new = Dim::from(Symbol::New);
        let past = Dim::from(Symbol::Past);
        assert_eq!((Dim::total() - 1) + 1 - &past, new);
        assert_eq!(Dim::total() * &new, &new * &new + &new * &past);
        assert_eq!(format!("{:?}", Dim::total() * 2 - 1), "2*past+2*new-1");
        assert_eq!((Dim::total() * 2 - 1).at(Bindings::step(3, 10)), 25);
    }

    #[test]
    fn division_is_exact_or_refused() {
        let new = Dim::from(Symbol::New);
        assert_eq!((Dim::total() * &new * 6).checked_div(&(Dim::total() * 2)), Some(&new * 3));
        assert_eq!(Dim::total().checked_div(&new), None);
        assert_eq!(Dim::int(7).checked_div(&Dim::int(2)), None);
        assert_eq!(Dim::int(7).checked_div(&Dim::ZERO), None);
    }

    #[test]
    fn order_is_claimed_only_where_it_always_holds() {
        let new = Dim::from(Symbol::New);
        let past = Dim::from(Symbol::Past);
        assert!(Dim::int(1).at_most(&new) && past.at_most(&(Dim::total() - 1)));
        assert!(!Dim::int(2).at_most(&new) && !Dim::int(1).at_most(&past) && !new.at_most(&Dim::int(1000)));
        let scored = Dim::from(Symbol::Scored);
        assert!(Dim::ONE.at_most(&scored) && scored.at_most(&new) && !new.at_most(&scored));
    }
}
