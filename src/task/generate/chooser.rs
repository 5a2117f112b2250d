//! Chooses tokens on the host, for the requests that the device's sampler cannot serve: it changes the logits by the
//! bias, the penalties and the grammar, in that order, and then draws as the device would.

use std::collections::BTreeMap;

use crate::backend::draw;
use crate::error::Result;
use crate::grammar::Matcher;
use crate::graph::Sampling;
use crate::task::engine::Chooser;
use crate::task::{Constraint, GenerateOptions};

pub struct HostChooser<'a> {
    sampling: Sampling,
    bias: &'a BTreeMap<u32, f64>,
    presence: f32,
    frequency: f32,
    repetition: f32,
    /// The tokens of the prompt and the reply, each with how often the reply has it.
    seen: BTreeMap<u32, u32>,
    matcher: Option<Matcher>,
    /// The last token, which the matcher takes in while the device is busy.
    unconsumed: Option<u32>,
    mask: Vec<u32>,
    scores: Vec<f32>,
}

impl<'a> HostChooser<'a> {
    pub fn if_needed(prompt: &[u32], options: &'a GenerateOptions, sampling: Sampling) -> Result<Option<Self>> {
        let presence = options.presence_penalty.unwrap_or(0.0) as f32;
        let frequency = options.frequency_penalty.unwrap_or(0.0) as f32;
        let repetition = options.repetition_penalty.unwrap_or(1.0) as f32;
        let matcher = options.constraint.as_ref().map(Constraint::start).transpose()?;
        let is_needed = (presence, frequency, repetition) != (0.0, 0.0, 1.0)
            || options.logit_bias.values().any(|&bias| bias != 0.0)
            || matcher.is_some();
        Ok(is_needed.then(|| Self {
            sampling,
            bias: &options.logit_bias,
            presence,
            frequency,
            repetition,
            seen: prompt.iter().map(|&token| (token, 0)).collect(),
            matcher,
            unconsumed: None,
            mask: Vec::new(),
            scores: Vec::new(),
        }))
    }
}

impl Chooser for HostChooser<'_> {
    fn prepare(&mut self) -> Result<()> {
        if let Some(matcher) = &mut self.matcher {
            self.unconsumed.take().map_or(Ok(()), |token| matcher.consume(token))?;
            self.mask = matcher.mask()?;
        }
        Ok(())
    }

    fn choose(&mut self, logits: &[f32], position: usize) -> Result<u32> {
        logits.clone_into(&mut self.scores);
        for (&token, &bias) in self.bias {
            self.scores[token as usize] += bias as f32;
        }
        for (&token, &count) in &self.seen {
            // A prompt may have tokens that the model can read but not write.
            let Some(score) = self.scores.get_mut(token as usize) else { continue };
            *score = if *score < 0.0 { *score * self.repetition } else { *score / self.repetition };
            *score -= self.presence * f32::from(count > 0) + self.frequency * count as f32;
        }
        for (scores, allowed) in self.scores.chunks_mut(u32::BITS as usize).zip(&self.mask) {
            for (bit, score) in scores.iter_mut().enumerate() {
                *score = if allowed >> bit & 1 == 1 { *score } else { f32::NEG_INFINITY };
            }
        }
        let token = draw(&self.scores, self.sampling, position as u32);
        *self.seen.entry(token).or_default() += 1;
        self.unconsumed = Some(token);
        Ok(token)
    }
}
