//! The settings of `Op::Sample`, as they travel to a backend.

/// What `Op::Sample` gives in place of a token when a logit is infinite or not a number.
pub const NO_TOKEN: i32 = -1;

/// Applied in the order of the fields, as transformers does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u32,
}

impl Sampling {
    pub const LENGTH: usize = 6;

    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// The seed goes in halves, each exact in a float.
    pub fn encode(self) -> [f32; Self::LENGTH] {
        [
            self.temperature,
            self.top_k as f32,
            self.top_p,
            self.min_p,
            (self.seed & 0xffff) as f32,
            (self.seed >> 16) as f32,
        ]
    }

    pub fn decode(settings: &[f32]) -> Self {
        let seed = settings[4] as u32 | (settings[5] as u32) << 16;
        Self { temperature: settings[0], top_k: settings[1] as u32, top_p: settings[2], min_p: settings[3], seed }
    }
}

/// What is done to the logits before a token is drawn, in the order of the fields. It follows `Sampling` in the
/// settings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Whether the op's `bias`, which has a float for each token, is added.
    pub is_biased: bool,
    /// Divides the logit of each of the last `window` tokens, or multiplies it if it is negative.
    pub repetition: f32,
    pub window: usize,
    /// Taken from the logit of each token of the reply: once, and for each time that it is there.
    pub presence: f32,
    pub frequency: f32,
    /// The position at which the reply starts.
    pub reply: usize,
    /// Whether the op's `allowed`, which has a bit for each token, rules the others out.
    pub is_masked: bool,
}

impl Penalties {
    pub const LENGTH: usize = 7;

    /// No sequence is longer, and floats count exactly up to here.
    pub const WHOLE_SEQUENCE: usize = 1 << 24;

    pub const NONE: Self = Self {
        is_biased: false,
        repetition: 1.0,
        window: Self::WHOLE_SEQUENCE,
        presence: 0.0,
        frequency: 0.0,
        reply: 0,
        is_masked: false,
    };

    pub fn encode(self) -> [f32; Self::LENGTH] {
        [
            self.is_biased.into(),
            self.repetition,
            self.window.min(Self::WHOLE_SEQUENCE) as f32,
            self.presence,
            self.frequency,
            self.reply as f32,
            self.is_masked.into(),
        ]
    }

    pub fn decode(settings: &[f32]) -> Self {
        Self {
            is_biased: settings[0] != 0.0,
            repetition: settings[1],
            window: settings[2] as usize,
            presence: settings[3],
            frequency: settings[4],
            reply: settings[5] as usize,
            is_masked: settings[6] != 0.0,
        }
    }
}
