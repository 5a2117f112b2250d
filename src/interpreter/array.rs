//! A tensor in the interpreter.

use lanecast_ir::{DType, Dim, HostOperand, HostSlice, Scalar, View, concatenate};
use ndarray::{ArcArray, ArrayD, IxDyn};

pub type Floats = ArcArray<f32, IxDyn>;

/// In row-major order, except for a cache on its way to attention, whose heads lie apart.
#[derive(Clone)]
pub enum Array {
    Floats(Floats),
    Ints(ArcArray<i64, IxDyn>),
    /// As their bits, so that they are moved by the integers' code.
    Doubles(ArcArray<i64, IxDyn>),
}

impl From<ArrayD<f32>> for Array {
    fn from(array: ArrayD<f32>) -> Self {
        Self::Floats(row_major(array))
    }
}

impl From<ArrayD<i64>> for Array {
    fn from(array: ArrayD<i64>) -> Self {
        Self::Ints(row_major(array))
    }
}

fn row_major<T: Clone>(array: ArrayD<T>) -> ArcArray<T, IxDyn> {
    if array.is_standard_layout() { array } else { array.as_standard_layout().into_owned() }.into()
}

impl Array {
    /// `None` if there are too few values.
    pub fn collect(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = Scalar>) -> Option<Self> {
        Self::collect_any(dtype, shape, &mut values.into_iter())
    }

    /// One copy of this serves every iterator, which keeps the wasm modules small.
    fn collect_any(dtype: DType, shape: &[usize], values: &mut dyn Iterator<Item = Scalar>) -> Option<Self> {
        fn fill<T: Clone + Default>(
            shape: &[usize],
            values: &mut dyn Iterator<Item = Scalar>,
            of: impl Fn(Scalar) -> T,
        ) -> Option<ArrayD<T>> {
            let mut all = vec![T::default(); shape.iter().product()];
            for element in &mut all {
                *element = of(values.next()?);
            }
            ArrayD::from_shape_vec(shape, all).ok()
        }
        let is_double = dtype == DType::F64;
        let word = |value: Scalar| if is_double { value.double().to_bits().cast_signed() } else { value.int() };
        match dtype.widened() {
            DType::F32 => fill(shape, values, Scalar::float).map(Self::from),
            _ => fill(shape, values, word).map(|words| Self::of_words(words, is_double)),
        }
    }

    fn of_words(words: ArrayD<i64>, is_double: bool) -> Self {
        if is_double { Self::Doubles(row_major(words)) } else { words.into() }
    }

    fn words(&self) -> Option<&ArcArray<i64, IxDyn>> {
        if let Self::Ints(array) | Self::Doubles(array) = self { Some(array) } else { None }
    }

    fn is_double(&self) -> bool {
        matches!(self, Self::Doubles(_))
    }

    pub fn in_row_major_order(self) -> Self {
        match self {
            Self::Floats(array) if !array.is_standard_layout() => array.as_standard_layout().into_owned().into(),
            _ => self,
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Floats(array) => array.shape(),
            Self::Ints(array) | Self::Doubles(array) => array.shape(),
        }
    }

    pub fn floats(&self) -> Option<&Floats> {
        if let Self::Floats(array) = self { Some(array) } else { None }
    }

    pub fn ints(&self) -> Option<&ArcArray<i64, IxDyn>> {
        if let Self::Ints(array) = self { Some(array) } else { None }
    }

    pub fn operand(&self) -> HostOperand<'_> {
        let elements = match self {
            Self::Floats(array) => HostSlice::Floats(array.as_slice().unwrap_or_default()),
            Self::Ints(array) => HostSlice::Ints(array.as_slice().unwrap_or_default()),
            Self::Doubles(array) => HostSlice::Doubles(array.as_slice().unwrap_or_default()),
        };
        HostOperand { shape: self.shape(), first: 0, elements }
    }

    pub fn scalars(&self) -> impl Iterator<Item = Scalar> {
        let operand = self.operand();
        (0..self.shape().iter().product()).map(move |index| operand.get(index))
    }

    pub fn view(&self, view: &View, shape: &[usize], size: impl Fn(&Dim) -> Option<usize>) -> Option<Self> {
        match self {
            Self::Floats(array) if matches!(view, View::Reshape(_)) => {
                array.clone().into_shape_with_order(shape).ok().map(Self::Floats)
            }
            Self::Floats(array) => view.apply(array.view(), shape, size).map(Self::from),
            Self::Ints(array) | Self::Doubles(array) => {
                view.apply(array.view(), shape, size).map(|words| Self::of_words(words, self.is_double()))
            }
        }
    }

    pub fn concat(axis: usize, parts: &[Self]) -> Option<Self> {
        let floats: Vec<_> = parts.iter().flat_map(Self::floats).map(|part| part.view()).collect();
        let words: Vec<_> = parts.iter().flat_map(Self::words).map(|part| part.view()).collect();
        match words.is_empty() {
            true => concatenate(axis, &floats).map(Self::from),
            false => concatenate(axis, &words).map(|all| Self::of_words(all, parts[0].is_double())),
        }
    }
}
