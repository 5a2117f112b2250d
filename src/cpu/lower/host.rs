//! The ops that run on the calling thread: lookups, sampling, and those that only the interpreter has.

use lanecast_base::{Result, error};
use lanecast_interpreter::{Array, History, draw_rows, limits, stored};
use lanecast_ir::{DType, Op, Storage, Type, Value};
use lanecast_simd::Tensor;

use super::{Outputs, Planner, misfit};
use crate::memory::elements;
use crate::plan::Action;

// SAFETY, of each use of `elements`: the tensor is dense, and an action runs between two jobs of its plan.

fn to_array(x: &Tensor) -> Option<Array> {
    Array::collect(x.dtype, &x.shape(), x.dtype.decode(unsafe { elements(x) }))
}

fn write(array: &Array, out: &Tensor) {
    unsafe { elements(out) }.copy_from_slice(&out.dtype.encode(array.scalars()));
}

impl Planner<'_> {
    pub fn on_host(&mut self, work: impl Fn() -> Option<()> + 'static) {
        let failure = || error!(Internal, "an op cannot be evaluated at these sizes");
        self.act(Action::Host(Box::new(move || work().map(|()| Vec::new()).ok_or_else(failure))));
    }

    pub fn interpret(&mut self, op: &Op, inputs: &[Value], outputs: &[Type]) -> Result<Outputs> {
        limits::check_op(op, &outputs[0], self.at)?;
        let args = inputs.iter().map(|&input| self.dense(input)).collect::<Result<Vec<_>>>()?;
        let results = outputs.iter().map(|ty| self.allocate(ty.dtype.widened(), &self.shape(&ty.shape)));
        let results = results.collect::<Result<Outputs>>()?;
        let dtypes =
            [inputs.first().map_or(outputs[0].dtype, |&first| self.model.graph.dtype(first)), outputs[0].dtype];
        let (op, plain, at, outs) = (op.clone(), self.model.plain, self.at, results.clone());
        self.on_host(move || {
            let args = args.iter().map(to_array).collect::<Option<Vec<_>>>()?;
            let arrays = plain.apply(&op, &args, dtypes, &outs[0].shape(), at)?;
            arrays.iter().zip(&outs).for_each(|(array, out)| write(array, out));
            Some(())
        });
        Ok(results)
    }

    pub fn gather(&mut self, indices: Value, shape: &[usize]) -> Result<Tensor> {
        let table = self.model.nodes[self.node].weights.first().ok_or_else(misfit)?.clone();
        let indices = self.dense(indices)?;
        let result = self.allocate(DType::F32, shape)?;
        let out = result.clone();
        self.on_host(move || {
            let rows = unsafe { elements(&out) }.chunks_exact_mut(out.width());
            for (index, row) in indices.dtype.decode(unsafe { elements(&indices) }).zip(rows) {
                table.read_row(index.int().rem_euclid(table.rows as i64) as usize, row);
            }
            Some(())
        });
        Ok(result)
    }

    /// What comes back from a cache of codes.
    pub fn through_codes(&mut self, x: &Tensor, storage: Storage) -> Result<Tensor> {
        let result = self.copied(x)?;
        let own = result.clone();
        self.on_host(move || {
            write(&Array::Floats(stored(to_array(&own)?.floats()?, storage)), &own);
            Some(())
        });
        Ok(result)
    }

    pub fn sample(&mut self, position: usize, inputs: &[Value], shape: &[usize]) -> Result<Tensor> {
        let args = inputs.iter().map(|&input| self.dense(input)).collect::<Result<Vec<_>>>()?;
        let result = self.allocate(DType::I32, shape)?;
        if let Some(Op::Input { name, .. }) = inputs.get(2).map(|&tokens| self.model.graph.op(tokens)) {
            // The ending reads it, even if no output is made of it.
            self.pool.share(*self.taken.last().ok_or_else(misfit)?);
            self.plan.endings[self.step].drawn = Some((name.clone(), result.clone()));
        }
        let history = self.sequence().states.history.clone();
        let past = self.at.past;
        let out = result.clone();
        self.on_host(move || unsafe {
            let all = &mut *history.borrow_mut();
            let history = args[2..].first_chunk().map(|[tokens, bias, allowed]| {
                all.resize(past, 0);
                all.extend(tokens.dtype.decode(elements(tokens)).map(|token| token.int() as u32));
                History { tokens: all, bias: elements(bias), allowed: elements(allowed) }
            });
            let drawn = draw_rows(elements(&args[0]), args[0].width(), elements(&args[1]), position, history)?;
            elements(&out).copy_from_slice(&drawn);
            Some(())
        });
        Ok(result)
    }
}
