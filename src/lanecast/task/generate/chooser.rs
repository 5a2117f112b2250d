//! Chooses tokens on the host, for the requests that the device's sampler cannot serve: those with a grammar, and those
//! of a model whose bans and biases follow the reply. It changes the logits by the biases, the penalties, the grammar
//! and the bans, in that order, and then draws as the device would.

use lanecast_backend::{draw, penalize, rule_out};
use lanecast_base::Result;
use lanecast_grammar::Matcher;
use lanecast_ir::{Penalties, Sampling};
use lanecast_text::Text;

use crate::task::engine::{Chooser, ReplySettings};
use crate::task::{Constraint, GenerateOptions};

pub struct HostChooser<'a> {
    text: &'a Text,
    options: &'a GenerateOptions,
    sampling: Sampling,
    penalties: Penalties,
    logits_width: usize,
    /// The prompt and the reply.
    sequence: Vec<u32>,
    matcher: Option<Box<dyn Matcher>>,
    /// These two are worked out when they are first wanted for the next token.
    allowed: Option<Vec<u32>>,
    forced: Option<Vec<u32>>,
}

impl<'a> HostChooser<'a> {
    pub fn if_needed(
        prompt: &[u32],
        options: &'a GenerateOptions,
        text: &'a Text,
        settings: &ReplySettings,
        logits_width: usize,
    ) -> Result<Option<Self>> {
        let matcher = options.constraint.as_ref().map(Constraint::start).transpose()?;
        Ok((matcher.is_some() || text.defaults.follows_the_reply(prompt.len())).then(|| Self {
            text,
            options,
            sampling: settings.sampling,
            penalties: settings.penalties,
            logits_width,
            sequence: prompt.to_vec(),
            matcher,
            allowed: None,
            forced: None,
        }))
    }

    fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let mut scores = logits.to_vec();
        let asked = self.options.logit_bias.iter().map(|(&token, &bias)| (token, bias as f32));
        for (token, bias) in asked.chain(self.text.defaults.biases(&self.sequence)) {
            add(&mut scores, token, bias);
        }
        penalize(&mut scores, self.penalties, &self.sequence);
        rule_out(&mut scores, self.allowed()?);
        Ok(draw(&self.without_bans(scores), self.sampling, self.sequence.len() as u32))
    }

    /// The bans yield where a grammar allows nothing else.
    fn without_bans(&self, scores: Vec<f32>) -> Vec<f32> {
        let banned = self.text.defaults.banned(&self.sequence, self.penalties.reply, &self.text.end_tokens);
        if banned.is_empty() {
            return scores;
        }
        let mut rest = scores.clone();
        banned.into_iter().for_each(|token| add(&mut rest, token, f32::NEG_INFINITY));
        if rest.iter().any(|score| score.is_finite()) { rest } else { scores }
    }

    /// What the grammar forces, in the tokens that a prompt would have for it.
    fn spell_forced(&mut self) -> Result<Vec<u32>> {
        if !self.all_allowed_start_alike()? {
            return Ok(Vec::new());
        }
        let bytes = self.matcher.as_mut().map(|matcher| matcher.forced()).transpose()?.unwrap_or_default();
        let before = self.sequence[self.penalties.reply..].last().copied();
        let tokens = self.text.tokenizer()?.continuation(before, &bytes).into_iter();
        let is_text = |token: &u32| (*token as usize) < self.logits_width && !self.text.end_tokens.contains(token);
        Ok(tokens.take_while(is_text).collect())
    }

    /// Only then can anything be forced. Asking the grammar costs a copy of its parser, and this mostly ends at once.
    fn all_allowed_start_alike(&mut self) -> Result<bool> {
        let text = self.text;
        let words = (0..).step_by(32).zip(self.allowed()?).filter(|&(_, &bits)| bits != 0);
        let ids = words.flat_map(|(first, &bits)| (first..first + 32).filter(move |id| bits >> (id % 32) & 1 == 1));
        let mut starts = ids.map(|id| text.tokenizer().ok()?.bytes(id).first().copied());
        Ok(starts.next().is_some_and(|first| first.is_some() && starts.all(|start| start == first)))
    }
}

impl Chooser for HostChooser<'_> {
    fn allowed(&mut self) -> Result<&[u32]> {
        if let (None, Some(matcher)) = (&self.allowed, &mut self.matcher) {
            // llguidance has a bit more than there are tokens.
            let mut mask = matcher.mask()?;
            mask.resize(self.logits_width.div_ceil(32), 0);
            self.allowed = Some(mask);
        }
        Ok(self.allowed.as_deref().unwrap_or_default())
    }

    fn forced(&mut self) -> Result<&[u32]> {
        if self.forced.is_none() {
            self.forced = Some(self.spell_forced()?);
        }
        Ok(self.forced.as_deref().unwrap_or_default())
    }

    fn choose(&mut self, logits: &[f32]) -> Result<u32> {
        let token = match self.forced()?.first() {
            Some(&token) => token,
            None => self.draw(logits)?,
        };
        self.forced = self.forced.take().filter(|forced| forced.len() > 1).map(|mut forced| forced.split_off(1));
        self.allowed = None;
        self.sequence.push(token);
        // A grammar has nothing to say after an end token.
        let matcher = self.matcher.as_mut().filter(|_| !self.text.end_tokens.contains(&token));
        matcher.map_or(Ok(()), |matcher| matcher.consume(token)).map(|()| token)
    }
}

/// A model's files may name a token that it cannot write.
fn add(scores: &mut [f32], token: u32, bias: f32) {
    if let Some(score) = scores.get_mut(token as usize) {
        *score += bias;
    }
}
