//! Elementwise expressions, and with `Expr::Arg(0)`, copies between layouts.

use super::builder::{Kernel, coordinates};
use super::{Count, Dispatch, Tensor, wgsl};
use crate::graph::{Binary, Expr, Unary};

const THREADS: u32 = 64;

pub fn map(expr: &Expr, inputs: &[Tensor], y: &Tensor) -> Dispatch {
    let count = y.count();
    let tensors: Vec<Tensor> = inputs.iter().map(|input| input.expand(&y.shape)).chain([y.clone()]).collect();
    // Where all can be flattened, no thread has to divide.
    let flat: Option<Vec<_>> = tensors.iter().map(|tensor| tensor.reshape(std::slice::from_ref(&count))).collect();
    let tensors = flat.unwrap_or(tensors);
    let (inputs, y) = (&tensors[..inputs.len()], &tensors[inputs.len()]);

    let mut kernel =
        Kernel::new("map", THREADS, wgsl!("map")).code(wgsl!("lib/scalar")).parameter("count", &count).write("y", y);
    for (index, input) in inputs.iter().enumerate() {
        kernel = kernel.read(&format!("arg{index}"), input);
    }
    let mut locate = String::from("var i0 = index;");
    for axis in (1..y.shape.len()).rev() {
        locate += &format!(" let i{axis} = i0 % p.size{axis}; i0 /= p.size{axis};");
        kernel = kernel.parameter(&format!("size{axis}"), &y.shape[axis]);
    }
    let at = coordinates(y.shape.len(), "");
    let apply = format!("fn apply(index: u32) {{ {locate} set_y({at}{}); }}", print(expr, &at));
    kernel.code(&apply).launch([Count::groups(count, THREADS), 1.into(), 1.into()])
}

fn print(expr: &Expr, at: &str) -> String {
    match expr {
        Expr::Arg(index) => format!("arg{index}({at})"),
        Expr::Unary(op, x) => {
            let function = match op {
                Unary::Sigmoid => "sigmoid",
                Unary::Silu => "silu",
                Unary::RoundToF16 => "round_to_f16",
                Unary::RoundToBF16 => "round_to_bf16",
            };
            format!("{function}({})", print(x, at))
        }
        Expr::Binary(op, a, b) => {
            let symbol = match op {
                Binary::Add => '+',
                Binary::Sub => '-',
                Binary::Mul => '*',
            };
            format!("({} {symbol} {})", print(a, at), print(b, at))
        }
    }
}
