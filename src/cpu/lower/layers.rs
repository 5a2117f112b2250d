//! The blocks of a transformer, but for its matmuls.

use lanecast_base::Result;
use lanecast_ir::{self as ir, AttentionForm, DType, Extras, Float, NormKind, Op, Storage, TOKEN_AXIS, Type, Value};
use lanecast_simd::{Attention, LinearAttention, Norm, Rope, Softmax, Sort, Tensor};
use smallvec::smallvec;

use super::elements::Common;
use super::{Outputs, Planner, misfit};

impl Planner<'_> {
    pub fn softmax(&mut self, x: Value, is_log: bool) -> Result<Tensor> {
        let x = self.rows(x)?;
        let out = self.allocate(DType::F32, &x.shape())?;
        self.push(Softmax { x, is_log, out: out.first.cast() });
        Ok(out)
    }

    pub fn sort(&mut self, x: Value, descending: bool) -> Result<Tensor> {
        let x = self.rows(x)?;
        let out = self.allocate(DType::I32, &x.shape())?;
        self.push(Sort { x, descending, out: out.first.cast() });
        Ok(out)
    }

    /// The norm of the one or two `terms`' sum, and with two that sum.
    pub fn norm_of(&mut self, attrs: ir::Norm, terms: &[Value], affine: &[Value]) -> Result<Outputs> {
        let x = self.rows(terms[0])?;
        let mut vectors = [None; 2];
        for (vector, &value) in vectors.iter_mut().zip(affine) {
            *vector = Some(self.dense(value)?.first.cast_const().cast());
        }
        let Some(&other) = terms.get(1) else { return Ok(smallvec![self.norm(attrs, x, None, vectors)?]) };
        let sum = self.allocate(DType::F32, &x.shape())?;
        let added = Some((self.rows(other)?, sum.first.cast()));
        Ok(smallvec![self.norm(attrs, x, added, vectors)?, sum])
    }

    fn norm(
        &mut self,
        attrs: ir::Norm,
        x: Tensor,
        added: Option<(Tensor, *mut f32)>,
        affine: [Option<*const f32>; 2],
    ) -> Result<Tensor> {
        let out = self.allocate(DType::F32, &x.shape())?;
        self.push(Norm { attrs, x, added, affine, out: out.first.cast() });
        Ok(out)
    }

    pub fn rms_norm(&mut self, x: Tensor, epsilon: Float, norm_weight: *const f32) -> Result<Tensor> {
        self.norm(ir::Norm { epsilon, kind: NormKind::Rms }, x, None, [Some(norm_weight), None])
    }

    pub fn rope(&mut self, attrs: ir::Rope, x: Tensor, tables: &[Value]) -> Result<Tensor> {
        let mut table = |index: usize| {
            let own = self.rows(tables[index])?;
            own.broadcast(&[x.size(0), x.size(TOKEN_AXIS), own.width()]).ok_or_else(misfit)
        };
        let tables = [table(0)?, table(1)?];
        let out = self.allocate(DType::F32, &x.shape())?;
        self.push(Rope { attrs, x, tables, out: out.clone() });
        Ok(out)
    }

    /// Writes what a cache with that storage would give back.
    pub fn store(&mut self, x: &Tensor, storage: Storage, out: &Tensor) -> Result<()> {
        match storage {
            Storage::F32 => self.copy(x, out),
            Storage::F16 | Storage::BF16 => self.map(&self.common(Common::Cast(storage))?, vec![x.clone()], out),
            Storage::Codes(_) => self.through_codes(x, storage).and_then(|x| self.copy(&x, out)),
        }
    }

    pub fn append(&mut self, state: Value, x: &Tensor) -> Result<Tensor> {
        let &Op::State { index, storage, .. } = self.model.graph.op(state) else { return Err(misfit()) };
        let past = self.at.past;
        let mut shape = x.shape();
        shape[TOKEN_AXIS] += past;
        let all = self.sequence().states.cache(index, &shape)?;
        self.store(x, storage, &all.clone().slice(TOKEN_AXIS, past, x.size(TOKEN_AXIS)).ok_or_else(misfit)?)?;
        Ok(all)
    }

    pub fn rope_append(&mut self, attrs: ir::Rope, epsilons: Option<[Float; 2]>, inputs: &[Value]) -> Result<Outputs> {
        let mut turned = |side: usize| {
            let mut x = self.rows(inputs[side])?;
            if let Some(epsilons) = epsilons {
                let norm_weights = self.rows(inputs[7])?;
                x = self.rms_norm(x, epsilons[side], norm_weights.at([side]))?;
            }
            self.rope(attrs, x, &inputs[3..])
        };
        let [q, k] = [turned(0)?, turned(1)?];
        let v = self.tensor(inputs[2])?;
        Ok(smallvec![q, self.append(inputs[5], &k)?, self.append(inputs[6], &v)?])
    }

    /// As `[batch, heads, tokens, width]`, with the tokens outside the heads, where the next matmul wants them.
    pub fn by_tokens(&mut self, shape: &[usize]) -> Result<Tensor> {
        Ok(self.allocate(DType::F32, &[shape[0], shape[2], shape[1], shape[3]])?.transpose(&[0, 2, 1, 3]))
    }

    pub fn attention(&mut self, attrs: &AttentionForm, inputs: &[Value], shape: &[usize]) -> Result<Tensor> {
        let out = self.by_tokens(shape)?;
        let job = self.attention_job(attrs, inputs, out.clone())?;
        self.push(job);
        Ok(out)
    }

    pub fn attention_job(&mut self, attrs: &AttentionForm, inputs: &[Value], out: Tensor) -> Result<Attention> {
        let shape = out.shape();
        let given = attrs.extras.take(&inputs[3..]);
        let inputs = [self.rows(inputs[0])?, self.rows(inputs[1])?, self.rows(inputs[2])?];
        let mut extra = |value: Option<&Value>, shape: &[usize]| {
            value.map(|&value| self.dense_in(value, 0)?.broadcast(shape).ok_or_else(misfit)).transpose()
        };
        let extras = Extras {
            rows: extra(given.rows, &[shape[0], 2])?,
            mask: extra(given.mask, &[shape[0], shape[1], shape[2], inputs[1].size(TOKEN_AXIS)])?,
            sinks: extra(given.sinks, &shape[1..2])?,
            slopes: extra(given.slopes, &shape[1..2])?,
        };
        Ok(Attention {
            inputs,
            extras,
            scale: attrs.scale.0,
            softcap: attrs.softcap.map(|cap| cap.0),
            offset: attrs.offset.at(self.at),
            before: attrs.before,
            is_chunked: attrs.is_chunked,
            after: attrs.after.map(|after| after + if attrs.sees_ahead { self.at.ahead } else { 0 }),
            out,
            lanes: self.model.isa.lanes,
        })
    }

    pub fn linear_attention(
        &mut self,
        attrs: ir::LinearAttention,
        inputs: &[Value],
        types: &[Type],
    ) -> Result<Outputs> {
        let all = inputs.iter().map(|&input| self.rows(input)).collect::<Result<Vec<_>>>()?;
        let mut outputs: Outputs = smallvec![self.by_tokens(&self.shape(&types[0].shape))?];
        for ty in &types[1..] {
            outputs.push(self.allocate(DType::F32, &self.shape(&ty.shape))?);
        }
        self.push(LinearAttention {
            attrs,
            optional: attrs.optional(&Vec::from_iter(&all)).map(|input| input.cloned()),
            inputs: all.first_chunk().cloned().ok_or_else(misfit)?,
            out: outputs[0].clone(),
            state: outputs[1].clone(),
            trail: outputs.get(2).cloned(),
        });
        Ok(outputs)
    }
}
