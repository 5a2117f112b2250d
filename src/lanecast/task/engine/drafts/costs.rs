//! What steps cost on this device, as measured while it generates. All but `step` are in units of that.

use super::Mean;

/// An estimate that has had no sample for about this many steps is measured again.
const MEMORY: f32 = 512.0;

/// A further token in a step is taken to cost this much, until that has been measured.
const ROW: f32 = 0.15;
const PREDICTION: f32 = 0.1;

pub struct Costs {
    /// The seconds of a plain step, while steps follow each other.
    step: Mean,
    /// The seconds that a step takes more if the host waits for the one before it.
    latency: Mean,
    row: Mean,
    /// Of a multi-token head for one step, or of a draft model for one token.
    prediction: Mean,
    /// The first step of several tokens may have to compile shaders.
    is_warm: bool,
}

/// The time until a step's result came, from its submission or from the result before it.
pub struct StepTime {
    pub seconds: f32,
    pub rows: usize,
    /// Whether it ran a multi-token head.
    pub predicts: bool,
    /// Whether the device was idle when it was submitted, and runs beside the host.
    pub is_lone: bool,
}

impl Default for Costs {
    fn default() -> Self {
        let [row, prediction] = [ROW, PREDICTION].map(|prior| Mean::new(prior, 1.0));
        Self { step: Mean::new(0.0, 0.0), latency: Mean::new(0.0, 0.0), row, prediction, is_warm: false }
    }
}

impl Costs {
    pub fn knows_step(&self) -> bool {
        self.step.weight >= 2.5
    }

    pub fn knows_latency(&self) -> bool {
        self.latency.weight >= 0.4
    }

    pub fn latency(&self) -> f32 {
        self.in_steps(self.latency.value)
    }

    pub fn row(&self) -> f32 {
        self.row.value
    }

    pub fn prediction(&self) -> f32 {
        self.prediction.value
    }

    fn in_steps(&self, seconds: f32) -> f32 {
        seconds / self.step.value.max(1e-6)
    }

    pub fn record(&mut self, StepTime { seconds, rows, predicts, is_lone }: StepTime) {
        self.step.fade(self.step.value, MEMORY);
        self.latency.fade(self.latency.value, MEMORY);
        // A cost that keeps drafts from being tried is never measured again, unless it falls by itself.
        self.row.fade(ROW, MEMORY);
        self.prediction.fade(PREDICTION, MEMORY);
        if rows == 1 && !predicts {
            match is_lone {
                false => self.step.add(seconds),
                true if self.knows_step() => self.latency.add((seconds - self.step.value).max(0.0)),
                true => {}
            }
            return;
        }
        // Where results come in bursts, the time between two says little about either.
        let is_telling = self.knows_step() && (is_lone || self.latency() < 1.0);
        if !std::mem::replace(&mut self.is_warm, true) || !is_telling {
            return;
        }
        let more = self.in_steps(seconds) - 1.0 - if is_lone { self.latency() } else { 0.0 };
        let further = (rows - 1) as f32;
        match predicts {
            true => self.prediction.add((more - self.row() * further).clamp(0.0, 2.0)),
            false => self.row.add((more / further).clamp(0.0, 1.5)),
        }
    }

    /// Of a draft model.
    pub fn record_prediction(&mut self, seconds: f32, tokens: usize) {
        let own = (self.in_steps(seconds) - self.latency()) / tokens as f32;
        self.prediction.add(own.clamp(0.0, 2.0));
    }

    /// For tests, which must not depend on time.
    #[cfg(test)]
    pub fn fixed(latency: f32, row: f32) -> Self {
        let [step, latency, row, prediction] = [1.0, latency, row, 0.0].map(|value| Mean::new(value, 16.0));
        Self { step, latency, row, prediction, is_warm: true }
    }
}
