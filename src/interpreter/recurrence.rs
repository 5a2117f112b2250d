//! LSTM and GRU, step by step.

use lanecast_ir::{Cell, Recurrence};

use super::{Array, Floats};

/// `shape` is that of the result.
pub fn run(attrs: Recurrence, args: &[Array], shape: &[usize]) -> Option<Vec<Array>> {
    let [projected, weights, bias, states] = args.first_chunk()?.each_ref().map(|arg| arg.floats()?.as_slice());
    let [projected, weights, bias] = [projected?, weights?, bias?];
    let mut states = states?.to_vec();
    let &[steps, directions, batch, hidden] = shape else { return None };
    let width = attrs.cell.gates() * hidden;
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    let mut y = vec![0.0; shape.iter().product()];
    for own in 0..directions * batch {
        let [direction, row] = [own / batch, own % batch];
        let length = (args[4].operand().get(row).int().max(0) as usize).min(steps);
        for step in (0..length).map(|step| if attrs.is_backwards(direction) { length - 1 - step } else { step }) {
            let x = &projected[((step * batch + row) * directions + direction) * width..];
            let mut sums = bias[direction * width..][..width].to_vec();
            for (unit, h) in states[own * hidden..][..hidden].iter().enumerate() {
                let weights = &weights[(direction * hidden + unit) * width..];
                sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += h * weight);
            }
            for unit in 0..hidden {
                let gate = |index: usize| x[index * hidden + unit] + sums[index * hidden + unit];
                let at = own * hidden + unit;
                states[at] = match attrs.cell {
                    Cell::Lstm => {
                        let cell = &mut states[directions * batch * hidden + at];
                        *cell = sigmoid(gate(2)) * *cell + sigmoid(gate(0)) * gate(3).tanh();
                        sigmoid(gate(1)) * cell.tanh()
                    }
                    Cell::Gru => {
                        let new = (x[2 * hidden + unit] + sigmoid(gate(1)) * sums[2 * hidden + unit]).tanh();
                        (1.0 - sigmoid(gate(0))) * new + sigmoid(gate(0)) * states[at]
                    }
                };
                y[step * directions * batch * hidden + at] = states[at];
            }
        }
    }
    let array = |shape: &[usize], values| Floats::from_shape_vec(shape, values).ok().map(Array::Floats);
    Some(vec![array(shape, y)?, array(args[3].shape(), states)?])
}
