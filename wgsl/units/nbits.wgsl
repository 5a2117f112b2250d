// ONNX's blocks, as `encoding::NBits` describes them. All of a Blocks is constant where this is called.

struct Blocks {
    bits: u32,
    size: u32,
    is_signed: bool,
    scales: u32,
    zeros: u32,
    // If `zeros` is CONSTANT.
    zero: f32,
}

const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;
const PACKED = 3u;
const CONSTANT = 4u;

fn float_at(plane: u32, index: u32, kind: u32) -> f32 {
    if kind == F32 {
        return bitcast<f32>(word(plane, index));
    }
    return select(half(plane, index), from_bfloat16(pair(plane, index)), kind == BF16);
}

// Signed codes are made unsigned by flipping their top bits, which adds this to each.
fn shift_of(blocks: Blocks) -> u32 {
    return select(0u, 1u << (blocks.bits - 1u), blocks.is_signed);
}

// The scale and offset of the block that holds a column.
fn nbits_factors(row: u32, col: u32, blocks: Blocks, scales: u32, zeros: u32) -> vec2f {
    let count = (COLS + blocks.size - 1u) / blocks.size;
    let block = min(col / blocks.size, count - 1u);
    var zero = blocks.zero + f32(shift_of(blocks));
    if blocks.zeros == PACKED {
        let packed = byte(zeros, row * ((count * blocks.bits + 7u) / 8u) + block * blocks.bits / 8u);
        zero = f32(extractBits(packed, block * blocks.bits % 8u, blocks.bits) ^ shift_of(blocks));
    } else if blocks.zeros != CONSTANT {
        zero += float_at(zeros, row * count + block, blocks.zeros);
    }
    return float_at(scales, row * count + block, blocks.scales) * vec2f(1.0, -zero);
}

fn unit_nbits(row: u32, index: u32, blocks: Blocks, codes: u32, scales: u32, zeros: u32) -> Unit {
    let low = nbits_factors(row, index * 32u, blocks, scales, zeros);
    var high = low;
    if blocks.size == 16u {
        high = nbits_factors(row, index * 32u + 16u, blocks, scales, zeros);
    }
    let scale = vec2f(low.x, high.x);
    let offset = vec2f(low.y, high.y);
    let at = row * UNITS + index;
    let flip = shift_of(blocks) * (0xffffffffu / ((1u << blocks.bits) - 1u));
    if blocks.bits == 2u {
        let front = crumbs_in_order(word(codes, 2u * at) ^ flip);
        return of_floats(front, crumbs_in_order(word(codes, 2u * at + 1u) ^ flip), scale, offset);
    }
    if blocks.bits == 8u {
        let front = quad(codes, 2u * at) ^ vec4u(flip);
        return of_bytes(front, quad(codes, 2u * at + 1u) ^ vec4u(flip), 8u, scale, 0.0, offset);
    }
    return of_nibbles(quad(codes, at) ^ vec4u(flip), scale, 0.0, offset);
}
