//! What an encoder gives a decoder for a file. It stays on the encoder's device.

use std::ops::Range;

use lanecast_ir::session::{Data, Splice};

/// Rows of floats, one for each token.
pub struct Embeddings {
    pub width: usize,
    /// In order: some rows of one of the encoder's results.
    runs: Vec<(Data, Range<usize>)>,
}

impl Embeddings {
    pub fn new(width: usize, runs: Vec<(Data, Range<usize>)>) -> Self {
        Self { width, runs }
    }

    pub fn tokens(&self) -> usize {
        self.runs.iter().map(|(_, rows)| rows.len()).sum()
    }

    /// What puts the rows of `tokens` in a step's input from its token `place` on. Its rows have `stride` floats.
    pub fn splices(&self, tokens: Range<usize>, place: usize, stride: usize) -> Vec<Splice> {
        let [width, stride] = [self.width, stride].map(|floats| floats * size_of::<f32>());
        let mut splices = Vec::new();
        let mut start = 0;
        for (data, rows) in &self.runs {
            let wanted = tokens.start.max(start)..tokens.end.min(start + rows.len());
            let together = if width == stride { wanted.len().max(1) } else { 1 };
            for token in wanted.step_by(together) {
                let first = (rows.start + token - start) * width;
                let to = (place + token - tokens.start) * stride;
                splices.push(Splice { from: data.clone(), bytes: first..first + together * width, to });
            }
            start += rows.len();
        }
        splices
    }

    /// Empty unless they are on the host.
    pub fn values(&self) -> Vec<f32> {
        let tokens = self.tokens();
        Data::spliced(tokens * self.width * size_of::<f32>(), self.splices(0..tokens, 0, self.width)).values()
    }
}
