//! RoPE's frequencies under each kind of scaling, as a decoder's configuration gives them.

use std::f64::consts::TAU;

use lanecast_base::{Result, bail, ensure};

use crate::rotary::plain_frequencies;
use crate::{Keys, Rotary};

impl Rotary {
    /// For heads of `width`, in the layers that see all earlier tokens, or in all layers if they do not differ.
    pub fn read(model: &Keys, width: usize) -> Result<Self> {
        Self::read_share(model, width, 1.0)
    }

    /// As [`read`](Self::read), for the families that have a `partial_rotary_factor` beside their other keys.
    pub fn read_partial(model: &Keys, width: usize) -> Result<Self> {
        Self::read_share(model, width, model.or("partial_rotary_factor", 1.0)?)
    }

    fn read_share(model: &Keys, width: usize, part: f64) -> Result<Self> {
        // Since transformers 5, `rope_parameters` holds everything.
        let parameters = model.at("rope_parameters")?;
        let own = if model.has("rope_scaling") {
            model.at("rope_scaling")?
        } else if parameters.has("full_attention") {
            parameters.at("full_attention")?
        } else {
            parameters
        };
        Scaling::new(model, &own, "rope_theta", part)?.rotary(width, own.get("rope.dimension_count")?)
    }

    /// For the layers with a sliding window, in a model that gives those a base of their own.
    pub fn read_local(model: &Keys, width: usize) -> Result<Self> {
        let own = match model.is_gguf() {
            true => Keys::json("", &serde_json::Value::Null),
            false => model.at("rope_parameters")?.at("sliding_attention")?,
        };
        Scaling::new(model, &own, "rope_local_base_freq", 1.0)?.rotary(width, model.get("rope.dimension_count_swa")?)
    }
}

struct Scaling<'a> {
    keys: &'a Keys<'a>,
    kind: String,
    base: f64,
    /// The share of a head that turns.
    part: f64,
    /// The context before it was stretched, and by what it was.
    original: f64,
    stretch: f64,
}

impl<'a> Scaling<'a> {
    fn new(model: &Keys, keys: &'a Keys<'a>, base_key: &str, part: f64) -> Result<Self> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let context: f64 = model.need("max_position_embeddings")?;
        let original = model.or(ORIGINAL, keys.or(ORIGINAL, context)?)?;
        Ok(Self {
            keys,
            kind: kind(keys)?,
            base: keys.or("rope_theta", model.or(base_key, 10_000.0)?)?,
            part: keys.or("partial_rotary_factor", part)?,
            original,
            stretch: keys.or("factor", context / original)?,
        })
    }

    /// GGUF says how many columns are `rotated`.
    fn rotary(&self, width: usize, rotated: Option<usize>) -> Result<Rotary> {
        let &Self { keys, original, stretch, .. } = self;
        let part = (self.part * width as f64) as usize;
        let rotated = rotated.unwrap_or(if self.kind == "proportional" { width } else { part });
        ensure!((2..=width).contains(&rotated), InvalidModel, "RoPE cannot rotate {rotated} columns of {width}");
        let plain = plain_frequencies(self.base, rotated);
        let divided = |key: &str| {
            let divisors: Vec<f64> = keys.need(key)?;
            let pairs = plain.len();
            ensure!(divisors.len() == pairs, InvalidModel, "RoPE has {} {key}, for {pairs} pairs", divisors.len());
            Ok(plain.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect::<Vec<_>>())
        };
        let mut frequencies = if keys.has("rope_freqs") { divided("rope_freqs")? } else { plain.clone() };
        // Each pair is slowed by the share that `slowed` gives it.
        let mut slow = |factor: f64, slowed: &dyn Fn(usize, f64) -> f64| {
            for (pair, frequency) in frequencies.iter_mut().enumerate() {
                *frequency *= 1.0 + slowed(pair, *frequency).clamp(0.0, 1.0) * (1.0 / factor - 1.0);
            }
        };
        let mut long = None;
        let mut amplitude = 1.0;
        match self.kind.as_str() {
            "default" | "mrope" => {}
            "linear" => slow(keys.need("factor")?, &|_, _| 1.0),
            "proportional" => {
                slow(keys.or("factor", 1.0)?, &|_, _| 1.0);
                frequencies.iter_mut().skip(part / 2).for_each(|frequency| *frequency = 0.0);
            }
            // Pairs that turn rarely within the original context slow down; those that turn often stay.
            "llama3" => {
                let low: f64 = keys.need("low_freq_factor")?;
                let high: f64 = keys.need("high_freq_factor")?;
                slow(keys.need("factor")?, &|_, frequency| (high - original * frequency / TAU) / (high - low));
            }
            // The first Phi-3 files called LongRoPE so.
            "yarn" if keys.has("long_factor") => {
                bail!(UnsupportedArchitecture, "RoPE scaling of type yarn with a long_factor is not supported")
            }
            // https://arxiv.org/abs/2309.00071
            "yarn" => {
                let [first, last] = self.yarn_ramp(rotated as f64)?;
                slow(stretch, &|pair, _| (pair as f64 - first) / if first == last { 0.001 } else { last - first });
                amplitude = keys.or("attention_factor", self.yarn_amplitude()?)?;
            }
            // https://arxiv.org/abs/2402.13753
            "longrope" | "su" => {
                long = Some(divided("long_factor")?);
                frequencies = divided("short_factor")?;
                amplitude = keys.or("attention_factor", (1.0 + stretch.max(1.0).ln() / original.ln()).sqrt())?;
            }
            other => bail!(UnsupportedArchitecture, "RoPE scaling of type {other} is not supported"),
        }

        let narrow = |all: Vec<f64>| all.into_iter().map(|frequency| frequency as f32).collect();
        let rotary = Rotary {
            frequencies: narrow(frequencies),
            long: long.map(narrow),
            amplitude: amplitude as f32,
            score_factor: self.nonzero("mscale_all_dim")?.map_or(1.0, |weight| self.grown(weight).powi(2)) as f32,
            original: original as usize,
            temperature: keys.or("llama_4_scaling_beta", 0.0)?,
            sections: keys.get::<Vec<usize>>("mrope_section")?.and_then(|all| all.first_chunk().copied()),
        };
        let factors = [rotary.amplitude, rotary.score_factor, rotary.temperature];
        let mut numbers = rotary.frequencies.iter().chain(rotary.long.iter().flatten()).chain(&factors);
        let is_valid = numbers.all(|number| number.is_finite()) && (1.0..=f64::from(i32::MAX)).contains(&original);
        ensure!(is_valid, InvalidModel, "RoPE's base or scaling is invalid");
        Ok(rotary)
    }

    /// The last pair that keeps its frequency, and the first that is slowed in full.
    fn yarn_ramp(&self, rotated: f64) -> Result<[f64; 2]> {
        let pair = |turns: f64| rotated / 2.0 * (self.original / (turns * TAU)).log(self.base);
        let mut first = pair(self.nonzero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair(self.nonzero("beta_slow")?.unwrap_or(1.0));
        if self.keys.or("truncate", true)? {
            first = first.floor();
            last = last.ceil();
        }
        Ok([first.max(0.0), last.min(rotated - 1.0)])
    }

    fn yarn_amplitude(&self) -> Result<f64> {
        let own = self.nonzero("mscale")?.or(self.keys.is_gguf().then_some(1.0));
        Ok(match (own, self.nonzero("mscale_all_dim")?) {
            (Some(own), Some(all)) => self.grown(own) / self.grown(all),
            _ => self.grown(1.0),
        })
    }

    fn grown(&self, weight: f64) -> f64 {
        1.0 + 0.1 * weight * self.stretch.max(1.0).ln()
    }

    fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.keys.get(key)?.filter(|&number| number != 0.0))
    }
}

fn kind(keys: &Keys) -> Result<String> {
    let stated: Option<String> = keys.get("rope_type")?.or(keys.get("type")?);
    if !keys.is_gguf() {
        return Ok(stated.unwrap_or("default".into()));
    }
    let kind = match stated.as_deref() {
        _ if keys.has("long_factor") => "longrope",
        None | Some("linear") if keys.or("factor", 0.0f64)? != 0.0 => "linear",
        None | Some("linear" | "none") => "default",
        Some(other) => other,
    };
    Ok(kind.into())
}
