//! The decoder of CogVLM, which is Llama with a second set of weights for an image's tokens:
//! <https://arxiv.org/abs/2311.03079>

use lanecast_base::Result;
use lanecast_io::weight::Weight;
use lanecast_ir::{DType, Expr, Math, Symbol, dims};
use lanecast_nn::{ChosenExperts, Experts, Heads, Rotary, Scope, Value, tabulate};

use super::llama::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const COGVLM: DecoderFamily = DecoderFamily {
    gguf_tensors: &[
        ("self_attn.vision_qkv_proj", "vis_attn_qkv"),
        ("self_attn.vision_o_proj", "vis_attn_output"),
        ("mlp.vision_gate_proj", "vis_gate"),
        ("mlp.vision_up_proj", "vis_up"),
        ("mlp.vision_down_proj", "vis_down"),
    ],
    ..DecoderFamily::new("cogvlm", &[], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let Config { norm, heads, .. } = Config::read(model)?;
    let x = model.embed(1.0)?;
    // All patches of an image have one position.
    let has_images = model.input_embeddings().is_some();
    let shift = has_images.then(|| model.position_id(4)).transpose()?;
    let attention =
        model.attention(heads, None).rope(model.shifted_rope(&Rotary::read(&model.keys, heads.width)?, shift)?);
    let choose = || {
        let is_image = model.position_id(0)?.greater(0).select(1, 0);
        let scores = tabulate(DType::F32, &dims![1, Symbol::New, 2], is_image.equals(Expr::index(2)).select(1.0, 0.0))?;
        Experts { count: 2, chosen: 1, normalized: true }.choose(x, scores.pick(0, 0)?)
    };
    let chosen = has_images.then(choose).transpose()?;

    let attend = |weights: &Scope, x| {
        let Heads { queries, keys, width } = heads;
        let [q, k, v] =
            linear(weights, "qkv_proj", chosen.as_ref(), x)?.split([queries, keys, keys].map(|count| count * width))?;
        let q = attention.prepare_queries(weights, q.split_heads(queries)?)?;
        let memory = attention.prepare_memory(weights, k.split_heads(keys)?, v.split_heads(keys)?)?;
        linear(weights, "o_proj", chosen.as_ref(), attention.attend(q, memory)?.join_heads()?)
    };
    let feed = |layer: &Scope, x| {
        let linear = |name, x| linear(&layer.at("mlp"), name, chosen.as_ref(), x);
        linear("down_proj", linear("up_proj", x)? * linear("gate_proj", x)?.silu())
    };
    model.finish(norm, model.layers(x, &mut |weights, _, x| llama::blocks(weights, norm, x, &attend, &feed))?)
}

/// The two sets are two experts, of which a token's kind chooses one. Text alone needs only the first.
fn linear(weights: &Scope, name: &str, chosen: Option<&ChosenExperts>, x: Value) -> Result<Value> {
    let Some(chosen) = chosen else {
        weights.ignore(&format!("vision_{name}"));
        return lanecast_nn::linear(&weights.at(name), x);
    };
    let [outputs, _] = weights.matrix_sizes(name)?;
    let matrix = |name: &str| weights.matrix(name, &[outputs, x.width()]);
    let stack = Weight::stack(vec![matrix(name)?, matrix(&format!("vision_{name}"))?]);
    chosen.linear(chosen.of(x)?.tokens, stack, None)?.reshape(&dims![1, x.size(1), outputs])
}
