//! The loops of training that run over all parameters on the host. They are here to be compiled for speed.

/// As torch has it: <https://arxiv.org/abs/1711.05101>.
pub struct AdamW {
    pub learning_rate: f32,
    pub weight_decay: f32,
    /// Counted from one.
    pub step: usize,
}

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;

impl AdamW {
    /// Each gradient is first multiplied by `factor`.
    #[inline(never)]
    pub fn apply(&self, values: &mut [f32], [means, squares]: &mut [Vec<f32>; 2], gradients: &[f32], factor: f32) {
        let [first, second] = BETAS.map(|beta| (1.0 - beta.powi(self.step as i32)) as f32);
        let shares = BETAS.map(|beta| (1.0 - beta) as f32);
        let kept = 1.0 - self.learning_rate * self.weight_decay;
        let [rate, root] = [self.learning_rate / first, second.sqrt()];
        for (((value, mean), square), gradient) in values.iter_mut().zip(means).zip(squares).zip(gradients) {
            let gradient = gradient * factor;
            *mean += shares[0] * (gradient - *mean);
            *square += shares[1] * (gradient * gradient - *square);
            *value = *value * kept - rate * *mean / (square.sqrt() / root + EPSILON);
        }
    }
}

/// `terms` are little-endian floats.
#[inline(never)]
pub fn add_floats(sums: &mut [f32], terms: &[u8]) {
    sums.iter_mut().zip(terms.as_chunks().0).for_each(|(sum, term)| *sum += f32::from_le_bytes(*term));
}

/// Euclidean.
#[inline(never)]
pub fn length(values: &[f32]) -> f64 {
    // Sums side by side do not wait for each other.
    let mut sums = [0.0; 8];
    for run in values.chunks(8) {
        sums.iter_mut().zip(run).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
    }
    sums.iter().sum::<f64>().sqrt()
}
