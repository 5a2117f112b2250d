//! Products with weights that are quantized in blocks, and lookups in them.

use super::gather::{indices, take};
use super::{Operator, microsoft, standard};
use crate::encoding::{Encoding, NBits};
use crate::error::{Result, ensure, error};
use crate::format::onnx::{ElementType, Tensor};
use crate::graph::{DType, Dim};
use crate::models::onnx::call::{Call, Outputs, dtype, one};
use crate::weight::Weight;

pub const OPS: &[Operator] = &[
    standard("DequantizePacked", dequantize_packed).note("Of an initializer in Q4_0, Q5_0, Q8_0, Q4_K or Q6_K"),
    microsoft("MatMulNBits", matmul_nbits).note("4 bits, with packed zero points or none; no `g_idx`"),
    microsoft("GatherBlockQuantized", gather_block_quantized).note("4 bits; a matrix, gathered by rows"),
];

fn dequantize_packed(call: &mut Call) -> Outputs {
    const FORMATS: [(&str, Encoding); 5] = [
        ("gguf:q4_0", Encoding::Q4_0),
        ("gguf:q5_0", Encoding::Q5_0),
        ("gguf:q8_0", Encoding::Q8_0),
        ("gguf:q4_k", Encoding::Q4_K),
        ("gguf:q6_k", Encoding::Q6_K),
    ];
    let (bytes, format) = (call.stored(0)?, call.text("format")?.unwrap_or_default());
    let found = FORMATS.into_iter().find(|&(name, _)| name == format);
    let (_, encoding) =
        found.ok_or_else(|| error!(UnsupportedWeightFormat, "the format {format:?} is not supported"))?;
    let (shape, dtype) =
        (call.counts("shape", 1)?.unwrap_or_default(), call.dtype("output_dtype")?.unwrap_or(DType::F32));
    ensure!(dtype.is_float(), InvalidModel, "it cannot give {dtype}");
    let weight = Weight::stored(&shape.iter().map(|&size| size as u64).collect::<Vec<_>>(), encoding, bytes.data)?;
    one(call.graph.constant(weight, dtype, shape.into_iter().map(Dim::from).collect())?)
}

fn matmul_nbits(call: &mut Call) -> Outputs {
    let (x, codes) = (call.value(0)?, call.stored(1)?);
    let (shape, block) = ([call.size("N")? as u64, call.size("K")? as u64], call.size("block_size")?);
    // It permits less exact arithmetic than ours.
    call.ignore(&["accuracy_level"]);
    let (weight, _) = quantized(call, codes, shape, block)?;
    let product = call.graph.project(x, weight)?;
    if !call.has(5) {
        return one(product);
    }
    let bias = call.value(5)?;
    one(call.graph.map(product + bias)?)
}

fn gather_block_quantized(call: &mut Call) -> Outputs {
    let codes = call.stored(0)?;
    let block = call.int("block_size")?.unwrap_or(128).clamp(0, i32::MAX.into()) as usize;
    let axes = [call.int("gather_axis")?.unwrap_or(0), call.int("quantize_axis")?.unwrap_or(1)];
    let by_rows = codes.shape.len() == 2 && axes.map(|axis| axis.rem_euclid(2)) == [0, 1];
    ensure!(by_rows, UnsupportedOp, "only a matrix that is gathered on axis 0 and quantized on axis 1 is supported");
    let in_bytes = codes.element == ElementType::UINT8;
    let shape = [codes.shape[0], codes.shape[1].saturating_mul(if in_bytes { 2 } else { 1 })];
    // Unlike MatMulNBits it pads no row, so each must end on a whole block, and on a whole byte of zero points.
    let multiple = block as u64 * if call.has(3) && !in_bytes { 2 } else { 1 };
    let cols = shape[1];
    ensure!(cols.is_multiple_of(multiple), UnsupportedWeightFormat, "its rows of {cols} are no multiple of {multiple}");
    let (weight, dtype) = quantized(call, codes, shape, block)?;
    let table = call.graph.matrix(weight, dtype)?;
    let indices = indices(call, 1, &call.graph.shape(table)[0].clone())?;
    one(take(call.graph, table, 0, indices)?)
}

/// Both quantized ops have their scales at input 2 and their zero points at input 3.
fn quantized(call: &mut Call, codes: Tensor, shape: [u64; 2], block: usize) -> Result<(Weight, DType)> {
    let (scales, zero_points) = (call.stored(2)?, call.has(3).then(|| call.stored(3)).transpose()?);
    let bits = call.int("bits")?.unwrap_or(4);
    ensure!(bits == 4, UnsupportedWeightFormat, "weights of {bits} bits are not supported; 4 bits are");
    ensure!(
        block.is_power_of_two() && (16..=256).contains(&block),
        UnsupportedWeightFormat,
        "blocks of {block} are not supported"
    );
    let types = (codes.element, zero_points.as_ref().map(|tensor| tensor.element));
    let supported = match types {
        (ElementType::UINT8 | ElementType::INT4, None) => true,
        (codes @ (ElementType::UINT8 | ElementType::UINT4 | ElementType::INT4), Some(zeros)) => codes == zeros,
        _ => false,
    };
    let zeros = types.1.map_or("no".into(), |element| element.to_string());
    ensure!(supported, UnsupportedWeightFormat, "codes of {} with {zeros} zero points are not supported", types.0);
    let dtype = dtype(scales.element)?;
    ensure!(matches!(dtype, DType::F32 | DType::F16), UnsupportedWeightFormat, "scales of {dtype:?} are not supported");
    let signed = codes.element == ElementType::INT4;
    let layout = NBits { block, half_scales: dtype == DType::F16, zero_points: zero_points.is_some(), signed };
    let sections = [codes, scales].into_iter().chain(zero_points).map(|tensor| tensor.data).collect();
    Ok((Weight::nbits(shape, layout, sections)?, dtype))
}
