"""The instruction counts of bench/counts: its reading of machine code, and a run on Mesa's compiler."""

import pytest

from bench.counts.__main__ import HEADINGS, main
from bench.counts.assembly import cost
from support.cli import BINARY

STATISTICS = "; VGPRs = 24\n; Spilled VGPRs = 0\n; Subgroups per SIMD = 32\n"
LOAD = "buffer_load_dwordx4 v[0:3], v9, s[4:7], 0 offen"
# Four codes in v0 to v3, their scale in v4, and four activations in v5 to v8.
DOT = ["v_mul_f32_e32 v10, v0, v5", *(f"v_fmac_f32_e32 v10, v{at}, v{at + 5}" for at in (1, 2, 3))]
DECODE = [f"v_mul_f32_e32 v{at}, v4, v{at}" for at in range(4)]


def kernel(*lines):
    return STATISTICS + "\n".join(line if line.endswith(":") else f"\t{line} ; 00" for line in [*lines, "s_endpgm"])


@pytest.mark.parametrize(
    ("body", "multiply_adds"),
    [
        (DOT, 4),
        ([*DECODE, *DOT], 4),
        ([*DOT, "v_fmac_f32_e32 v11, v10, v4"], 4),
        (["v_mul_f32_e32 v20, 0x3d800000, v20", "v_fmac_f32_e32 v21, v5, v5", *DOT], 4),
        ([*DECODE, "ds_write_b128 v9, v[0:3]", "ds_read_b128 v[0:3], v9", *DOT], 4),
        (["v_dot4_i32_i8 v1, v2, v3, 0", "v_cvt_f32_i32_e32 v1, v1", "v_fmac_f32_e32 v11, v1, v4"], 4),
        ([f"v_pk_fma_f16 v1, v{at}, v{at + 4}, v1" for at in (2, 3, 4)], 6),
        ([*DOT, "v_exp_f32_e32 v10, v10", "v_fmac_f32_e32 v11, v10, v4"], 5),
    ],
)
def test_decoding_and_scaling_are_not_multiply_adds(body, multiply_adds):
    counted = cost(kernel("BB1:", *body, "s_branch BB1"))
    assert (counted.vector, counted.multiply_adds) == (sum(it.startswith("v_") for it in body), multiply_adds)


def test_the_inner_loop_is_the_hot_one():
    inner = ["BB2:", "ds_read_b128 v[0:3], v9", *DOT, "s_cbranch_scc1 BB2"]
    after = [f"v_mul_f32_e32 v{at}, v{at}, v30" for at in range(10, 30)]
    counted = cost(kernel("BB1:", *DECODE[:3], *inner, "s_cbranch_execz BB3", "s_branch BB1", "BB3:", *after))
    assert (counted.vector, counted.shared, counted.around, counted.registers, counted.waves) == (4, 1, 3, 24, 32)


def test_loads_in_series_and_together():
    wait = "s_waitcnt vmcnt({})".format
    assert cost(kernel(LOAD, wait(0), LOAD, wait(0), LOAD, wait(0), *DOT)).waits == 3
    assert cost(kernel(LOAD, LOAD, LOAD, wait(2), wait(1), wait(0), *DOT)).waits == 1


def test_a_product_is_counted_by_name_for_both_gpus(capsys, monkeypatch):
    monkeypatch.setenv("LANECAST", BINARY)
    main(["--cases", "matmul-f32"])
    lines = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if "| lanecast " in line]
    rows = [dict(zip(HEADINGS, map(str.strip, line), strict=True)) for line in lines]
    assert [row["Kernel"].split(".")[0] for row in rows] == ["matmul", "matmul"]
    for row in rows:
        assert 16 <= int(row["Multiply-adds"]) <= 2 * int(row["Vector"])
