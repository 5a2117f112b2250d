//! The ops that read a weight by units, with a dispatch for each of its parts.

use super::places::Lowering;
use crate::error::{Result, error};
use crate::graph::{self, DType, Formula, Math, Reducer, Type, Value, dims};
use crate::kernels::{self, Epilogue, Path, Product, Routing, Tensor, WeightPart};

impl Lowering<'_> {
    pub(super) fn gather(&mut self, inputs: &[Value], ty: &Type) -> Result<Tensor> {
        let (indices, y) = (self.flat(inputs[1]), self.dense(ty.dtype, &ty.shape));
        let rows = self.rows(&y);
        for part in self.parts(inputs[0])? {
            self.dispatches.push(kernels::gather(&part, &self.graph.shape(inputs[0])[0], &indices, &rows));
        }
        Ok(y)
    }

    pub(super) fn product(
        &mut self,
        inputs: &[Value],
        form: graph::Product,
        ty: &Type,
        epilogue: Option<&Epilogue>,
    ) -> Result<Tensor> {
        let ((mut rows, y), vectors) = (self.by_rows(inputs[0], ty), &self.places_of(&inputs[2..]));
        let epilogue = self.across_lanes(&mut rows, vectors, epilogue);
        let ([x, rows], epilogue) = (&rows, epilogue.as_ref());
        let path = self.target.path(&x.shape[0]);
        self.multiply(Product { form, path, x, vectors, peaks: None, routing: None, y: rows, epilogue }, inputs[1])?;
        Ok(y)
    }

    pub(super) fn route(&mut self, scores: Value, normalized: bool, outputs: &[Type]) -> Vec<Tensor> {
        let (scores, [choices, weights]) =
            (self.place(scores), [0, 1].map(|port| self.dense(outputs[port].dtype, &outputs[port].shape)));
        self.dispatches.push(kernels::route(&self.target, normalized, [&scores, &choices, &weights]));
        vec![choices, weights]
    }

    pub(super) fn experts(
        &mut self,
        inputs: &[Value],
        form: graph::Product,
        experts: usize,
        ty: &Type,
    ) -> Result<Tensor> {
        let (([x, rows], y), vectors) = (self.by_rows(inputs[0], ty), &self.places_of(&inputs[3..]));
        let (path, mut table) = (self.target.path(&ty.shape[0]), self.flat(inputs[2]));
        if path != Path::Vector {
            if !self.groups.contains_key(&inputs[2]) {
                let members = self.dense(DType::I32, &dims![experts, &ty.shape[0] + 1]);
                self.dispatches.extend(kernels::group(&self.target, &table, &members));
                self.groups.insert(inputs[2], members);
            }
            table = self.groups[&inputs[2]].clone();
        }
        let choices = if self.graph.shape(inputs[0])[1].is(1) { y.size(1) } else { 1 };
        let routing = Some(Routing { experts, choices, table: &table });
        self.multiply(
            Product { form, path, x: &x, vectors, peaks: None, routing, y: &rows, epilogue: None },
            inputs[1],
        )?;
        Ok(y)
    }

    fn multiply(&mut self, product: Product, weight: Value) -> Result<()> {
        let peaks = matches!(product.path, Path::Matrix(_)).then(|| self.peaks(&product)).transpose()?;
        let product = Product { peaks: peaks.as_ref(), ..product };
        for part in self.parts(weight)? {
            self.dispatches.push(product.dispatch(&self.target, &part));
        }
        Ok(())
    }

    fn peaks(&mut self, &Product { x, form, vectors, .. }: &Product) -> Result<Tensor> {
        let (formula, inputs) = match vectors.last().filter(|_| form.norm.is_some()) {
            Some(gain) => {
                (Formula::of([DType::F32; 2], DType::F32, |[x, gain]| (x * gain).abs())?, vec![x.clone(), gain.clone()])
            }
            None => (Formula::of([DType::F32], DType::F32, |[x]| x.abs())?, vec![x.clone()]),
        };
        let ty = Type { dtype: DType::F32, shape: x.shape[..1].to_vec() };
        self.reduce(&formula, Reducer::Max, &inputs, &ty, &x.shape[1..], None)
    }

    fn parts(&mut self, value: Value) -> Result<Vec<WeightPart>> {
        let weight = self.graph.weight(value).ok_or_else(|| error!(Internal, "a weight is not a constant"))?;
        Ok(self.kept.parts(weight))
    }
}
