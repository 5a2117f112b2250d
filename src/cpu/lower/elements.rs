//! The ops that are a formula.

use lanecast_base::Result;
use lanecast_ir::{DType, Formula, Gate, Math, Op, Storage, Type, Value};
use lanecast_simd::{Epilogue, Job, Program, Rectifier, Tensor};

use super::{Planner, misfit};
use crate::plan::Action;

/// The formulas that a decoder's step needs in every layer.
#[derive(Clone, Copy)]
pub enum Common {
    Cast(Storage),
    Gate(Gate),
}

impl Planner<'_> {
    pub fn common(&self, common: Common) -> Result<Formula> {
        let index = match common {
            Common::Cast(storage) => usize::from(storage == Storage::F16),
            Common::Gate(gate) => 2 + gate as usize,
        };
        let make = || match common {
            Common::Cast(storage) => Formula::of([DType::F32], DType::F32, |[x]| x.cast(storage.dtype())),
            Common::Gate(gate) => Formula::of([DType::F32; 2], DType::F32, |[x, up]| gate.of(x) * up),
        };
        self.formulas[index].get_or_init(make).clone()
    }

    pub fn map(&mut self, formula: &Formula, operands: Vec<Tensor>, out: &Tensor) -> Result<()> {
        if out.count() > 0 {
            self.push(Program::map(formula, operands, out, self.at).ok_or_else(misfit)?);
        }
        Ok(())
    }

    /// A `Map` or a `Reduce`. `None` leaves it to the interpreter.
    pub fn formula(&mut self, op: &Op, inputs: &[Value], shape: &[usize]) -> Result<Option<Tensor>> {
        let operands = self.tensors(inputs)?;
        if operands.iter().any(|operand| operand.count() == 0) {
            return Ok(None);
        }
        match op {
            Op::Map { formula, ty } => {
                let out = self.allocate(ty.dtype.widened(), shape)?;
                self.map(formula, operands, &out).map(|()| Some(out))
            }
            Op::Reduce { formula, ty, over, reducer } if Program::can_reduce(*reducer, ty.dtype) => {
                let over = self.shape(over);
                if over.contains(&0) {
                    return Ok(None);
                }
                let out = self.allocate(ty.dtype.widened(), shape)?;
                self.push(Program::reduce(formula, operands, &out, (*reducer, &over), self.at).ok_or_else(misfit)?);
                Ok(Some(out))
            }
            _ => Ok(None),
        }
    }

    /// Applies a formula to a dense result in place. `arguments` puts that among the formula's other inputs.
    pub fn epilogue(
        &mut self,
        formula: &Formula,
        arguments: impl FnOnce(Tensor) -> Vec<Tensor>,
        result: &Tensor,
        ty: &Type,
    ) -> Result<Tensor> {
        let result = result.reshape(&self.shape(&ty.shape)).ok_or_else(misfit)?;
        let out = Tensor { dtype: ty.dtype.widened(), ..result.clone() };
        self.in_place(formula, arguments(result), &out).map(|()| out)
    }

    pub fn in_place(&mut self, formula: &Formula, operands: Vec<Tensor>, out: &Tensor) -> Result<()> {
        match self.plan.actions.last_mut().filter(|_| std::mem::take(&mut self.can_fuse)) {
            Some(Action::Job(Job::MatMul(last))) if last.out.0 == out.first.cast() && out.count() > 0 => {
                last.epilogue = match Rectifier::of(formula, &operands, out) {
                    Some(rectifier) => Epilogue::Rectifier(rectifier),
                    None => {
                        Epilogue::Program(Program::epilogue(formula, operands, out, self.at).ok_or_else(misfit)?.into())
                    }
                };
                Ok(())
            }
            _ => self.map(formula, operands, out),
        }
    }

    pub fn concat(&mut self, inputs: &[Value], axis: usize, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let out = self.allocate(dtype, shape)?;
        let mut start = 0;
        for part in self.tensors(inputs)? {
            self.copy(&part, &out.clone().slice(axis, start, part.size(axis)).ok_or_else(misfit)?)?;
            start += part.size(axis);
        }
        Ok(out)
    }
}
