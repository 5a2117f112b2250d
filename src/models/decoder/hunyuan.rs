//! The decoder of HunyuanOCR, which normalizes queries and keys after XD-RoPE: <https://arxiv.org/abs/2511.19575>

use lanecast_base::Result;
use lanecast_ir::{DType, Dim, Expr, Math, Symbol};
use lanecast_nn::{Activation, Angles, Keys, Rotary, Scope, gated_mlp, numbers};

use super::llama::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const HUNYUAN_VL: DecoderFamily = DecoderFamily {
    defaults: &[("rms_norm_eps", 1e-5)],
    tensors: &[("q_norm", "query_layernorm"), ("k_norm", "key_layernorm")],
    ..DecoderFamily::new("hunyuan_vl", &["hunyuan_vl"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let Config { norm, heads, .. } = Config::read(model)?;
    let angles = rope(model, heads.width)?;
    let attention = model.attention(heads, None).qk_norm(norm);
    let attend = |weights: &Scope, x| {
        let [q, k, v] = attention.project(weights, x)?;
        let q = attention.prepare_queries(weights, angles.rotate(q)?)?;
        let memory = attention.prepare_memory(weights, angles.rotate(k)?, v)?;
        attention.output(weights, attention.attend(q, memory)?, model.width)
    };
    let feed = |weights: &Scope, x| gated_mlp(&weights.at("mlp"), Activation::Silu, x);
    let x = model.layers(model.embed(1.0)?, &mut |weights, _, x| llama::blocks(weights, norm, x, &attend, &feed))?;
    model.finish(norm, x)
}

/// In an image's grid, sections of a head's *columns* turn with a token's index, its column, its row and the number of
/// its image. So the two columns of a pair turn by different angles.
fn rope(model: &CausalLm, width: usize) -> Result<Angles> {
    let keys = model.keys.at(if model.keys.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" })?;
    let keys = keys.aliased(&[("alpha", "rope.scaling.alpha"), ("mrope_section", "xdrope_section")]);
    let base: f64 = keys.or("rope_theta", model.keys.or("rope_theta", 1e4)?)?;
    let alpha = f64::from(keys.positive("alpha")?.unwrap_or(1.0));
    let rotary = Rotary::plain(base * alpha.powf(width as f64 / (width as f64 - 2.0)), width)?;
    if !model.input_embeddings().is_some_and(|given| given.have_axes) {
        return model.rope(&rotary);
    }

    let [image, time, down, across] = [0, 1, 2, 3].map(|column| model.position_id(column));
    let [image, time] = [image?, time?];
    let index = Expr::index(1) + Dim::from(Symbol::Past);
    let places = [index.clone(), across? - &time, down? - &time, &image - 1];
    let half = |axes: &[usize]| {
        let axes = numbers(DType::I32, &[axes.len()], axes.iter().map(|&axis| Dim::from(axis).into()).collect())?;
        let axis = axes.at([Expr::index(2)]);
        let place = (1..4).fold(places[0].clone(), |place, own| axis.equals(own as i32).select(&places[own], place));
        model.shifted_rope(&rotary, Some(image.greater(0).select(place - &index, 0)))
    };
    let axes = axes(&keys, rotary.pairs())?;
    half(&axes[..rotary.pairs()])?.beside(&half(&axes[rotary.pairs()..])?)
}

/// That of each column. With three sections, none turns with the index.
fn axes(keys: &Keys, pairs: usize) -> Result<Vec<usize>> {
    let sections: Vec<usize> = keys.need("mrope_section")?;
    if !(3..=4).contains(&sections.len()) || sections.iter().map(|&count| count as u64).sum::<u64>() != pairs as u64 {
        return Err(keys.invalid("mrope_section", &format!("three or four counts that make {pairs} pairs")));
    }
    let first = 4 - sections.len();
    Ok(sections.iter().zip(first..).flat_map(|(&count, axis)| std::iter::repeat_n(axis, 2 * count)).collect())
}
