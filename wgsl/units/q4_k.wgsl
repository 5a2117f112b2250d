// Side plane, for each eight units: the f16 factors of scales and of minimums, then a byte of
// scale and a byte of minimum for each unit.

fn unit(row: u32, index: u32) -> Unit {
    let words = codes[row * UNITS + index];
    let block = index / 8u * 5u;
    let factors = unpack2x16float(side_word(row, block)) * bytes4(side_pair(row, 2u * block + 2u + index % 8u)).xy;
    return Unit(bytes16(nibbles(words, 0u)), bytes16(nibbles(words, 1u)), factors.xx, -factors.yy);
}
