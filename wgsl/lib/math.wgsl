// Functions of floats, to a few units in the last place. WGSL promises its own far less: sin and
// cos to 2^-11 and only up to pi, log near 1 and tanh near 0 to an absolute error, pow for positive
// bases only. The polynomials are Taylor's, on ranges where they have converged. Needs scalar.wgsl.

const HALF_PI = 1.5707963267948966;

// Compilers reorder sums of floats, which undoes those that are written to cancel exactly. None can tell that
// `p.fold` is below 2^16, so none looks through this.
fn settled(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ (p.fold >> 16u));
}

fn float_min(a: f32, b: f32) -> f32 {
    return select(select(a, b, b < a || is_nan(b)), a, is_nan(a));
}

fn float_max(a: f32, b: f32) -> f32 {
    return select(select(a, b, b > a || is_nan(b)), a, is_nan(a));
}

// A GPU multiplies by the reciprocal, so 6 / 3 could fall short of 2, and be rounded down to 1.
fn float_div(a: f32, b: f32) -> f32 {
    let quotient = a / b;
    let whole = round(quotient);
    return select(quotient, whole, whole * b == a && round(b) == b && abs(a) < 0x1p24f);
}

// Long division in base 2, in which every subtraction is exact.
fn float_rem(a: f32, b: f32) -> f32 {
    if !is_finite(a) || is_nan(b) || b == 0.0 {
        return from_float32(NAN_BITS);
    }
    var rest = abs(a);
    while rest >= abs(b) {
        let aligned = from_float32((bitcast<u32>(rest) & INFINITY_BITS) | (bitcast<u32>(b) & 0x7fffffu));
        rest -= select(aligned, aligned * 0.5, aligned > rest);
    }
    return with_sign_of(rest, a);
}

fn float_pow(a: f32, b: f32) -> f32 {
    let whole = floor(b) == b;
    if whole && abs(b) <= 64.0 {
        var power = 1.0;
        var square = a;
        for (var bits = u32(abs(b)); bits > 0u; bits >>= 1u) {
            power *= select(1.0, square, (bits & 1u) == 1u);
            square *= square;
        }
        return select(power, 1.0 / power, b < 0.0);
    }
    let magnitude = select(float_exp(b * float_log(abs(a))), 1.0, abs(a) == 1.0);
    let of_negative = select(from_float32(NAN_BITS), select(magnitude, -magnitude, fract(b * 0.5) == 0.5), whole);
    return select(magnitude, of_negative, a < 0.0 && (whole || is_finite(a)));
}

fn float_exp(x: f32) -> f32 {
    let power = select(select(exp(x), 0.0, x < -104.0), from_float32(INFINITY_BITS), x > 88.73);
    return select(power, x, is_nan(x));
}

fn float_expm1(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x / 40320.0)));
    return select(float_exp(x) - 1.0, x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail))), abs(x) < 0.5);
}

// log(1 + x), as twice the inverse hyperbolic tangent of x / (2 + x).
fn log_near_one(x: f32) -> f32 {
    let s = x / (1.0 + 0.5 * x);
    let t = 0.25 * s * s;
    return s * (1.0 + t * (1.0 / 3.0 + t * (1.0 / 5.0 + t * (1.0 / 7.0 + t * (1.0 / 9.0 + t / 11.0)))));
}

fn float_log(x: f32) -> f32 {
    if !is_finite(x) || x <= 0.0 {
        return select(select(x, from_float32(NAN_BITS), x < 0.0), from_float32(INFINITY_BITS | SIGN_BIT), x == 0.0);
    }
    return select(log(x), log_near_one(x - 1.0), abs(x - 1.0) < 0.4);
}

fn float_log1p(x: f32) -> f32 {
    return select(float_log(1.0 + x), log_near_one(x), abs(x) < 0.4);
}

// sin(x + quarters * pi / 2). Pi is taken off in three parts, the first two of few bits, so that
// their multiples are exact up to angles of some 100,000.
fn shifted_sin(x: f32, quarters: i32) -> f32 {
    let turns = round(x / HALF_PI);
    let coarse = settled(fma(turns, -0x1.92p0f, x));
    let fine = settled(fma(turns, -0x1.fcp-12f, coarse));
    let r = fma(turns, 6.397578431e-7, fine);
    let t = r * r;
    let sine = r + r * t * (-1.0 / 6.0 + t * (1.0 / 120.0 + t * (-1.0 / 5040.0 + t / 362880.0)));
    let cosine = 1.0 + t * (-0.5 + t * (1.0 / 24.0 + t * (-1.0 / 720.0 + t * (1.0 / 40320.0 - t / 3628800.0))));
    let quadrant = i32(turns) + quarters;
    let result = select(sine, cosine, (quadrant & 1) == 1) * select(1.0, -1.0, (quadrant & 2) == 2);
    // Far out, where a float no longer resolves a turn, it at least stays in range.
    return select(from_float32(NAN_BITS), clamp(result, -1.0, 1.0), is_finite(x));
}

fn float_sin(x: f32) -> f32 {
    return shifted_sin(x, 0);
}

fn float_cos(x: f32) -> f32 {
    return shifted_sin(x, 1);
}

fn tan_of_half_angle(x: f32) -> f32 {
    return x / (1.0 + sqrt(1.0 + x * x));
}

fn float_atan(x: f32) -> f32 {
    let steep = abs(x) > 1.0;
    let r = tan_of_half_angle(tan_of_half_angle(select(abs(x), 1.0 / abs(x), steep)));
    let t = r * r;
    let angle = 4.0 * r * (1.0 + t * (-1.0 / 3.0 + t * (1.0 / 5.0 + t * (-1.0 / 7.0 + t / 9.0))));
    return with_sign_of(select(angle, HALF_PI - angle, steep), x);
}

fn float_tanh(x: f32) -> f32 {
    let e = float_expm1(-2.0 * abs(x));
    return with_sign_of(e / (e + 2.0), x);
}

// From 0.5 on, formula 7.1.26 of Abramowitz and Stegun.
fn float_erf(x: f32) -> f32 {
    let t = x * x;
    let series = 1.0 + t * (-1.0 / 3.0 + t * (0.1 + t * (-1.0 / 42.0 + t * (1.0 / 216.0 - t / 1320.0))));
    let u = 1.0 / (1.0 + 0.3275911 * abs(x));
    let tail = u * (0.254829592 + u * (-0.284496736 + u * (1.421413741 + u * (-1.453152027 + u * 1.061405429))));
    return select(with_sign_of(1.0 - tail * float_exp(-t), x), 1.1283791671 * x * series, t < 0.25);
}
