//! What a classifier's logits stand for, and how they become scores.

use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::format::{Content, ModelFile};
use lanecast_io::source::Location;
use lanecast_nn::Keys;
use lanecast_text::Tokenizer;

use super::modules;

/// What rerankers with two labels call that of a document that answers the query.
const RELEVANT: [&str; 4] = ["yes", "true", "relevant", "label_1"];

pub struct Labels {
    pub names: Vec<String>,
    problem: Problem,
}

/// transformers' `problem_type`.
#[derive(Clone, Copy, PartialEq)]
enum Problem {
    SingleLabel,
    MultiLabel,
    Regression,
}

impl Labels {
    /// Those that the files name, which may be none.
    pub async fn read(file: &ModelFile, location: &Location) -> Result<Self> {
        if let Content::Gguf(gguf) = &file.content {
            let keys = Keys::gguf(&gguf.metadata, gguf.metadata.text("general.architecture")?.unwrap_or_default());
            return Ok(Self { names: keys.or("classifier.output_labels", Vec::new())?, problem: Problem::SingleLabel });
        }
        let keys = Keys::json("config.json", &file.config(location).await?);
        let listed = keys.at("id2label")?;
        let names = (0..listed.names().len()).map(|id| listed.need(&id.to_string())).collect::<Result<_>>()?;
        let problem = match keys.get::<String>("problem_type")?.as_deref() {
            None | Some("single_label_classification") => Problem::SingleLabel,
            Some("multi_label_classification") => Problem::MultiLabel,
            Some("regression") => Problem::Regression,
            Some(_) => return Err(keys.unsupported("problem_type")),
        };
        Ok(Self { names, problem })
    }

    /// For a network with so many logits.
    pub fn complete(mut self, count: usize) -> Result<Self> {
        if self.names.is_empty() {
            self.names = (0..count).map(|id| format!("LABEL_{id}")).collect();
        }
        let named = self.names.len();
        ensure!(named == count, InvalidModel, "the model names {named} labels, and gives {count} logits");
        Ok(self)
    }

    /// One for each label, as in the pipeline of transformers.
    pub fn scores(&self, logits: &[f32]) -> Vec<f64> {
        let logits = logits.iter().map(|&logit| f64::from(logit));
        match self.problem {
            Problem::Regression => logits.collect(),
            Problem::SingleLabel if logits.len() > 1 => {
                let peak = logits.clone().fold(f64::MIN, f64::max);
                let powers = logits.map(|logit| (logit - peak).exp());
                let sum: f64 = powers.clone().sum();
                powers.map(|power| power / sum).collect()
            }
            _ => logits.map(sigmoid).collect(),
        }
    }

    /// What tells from a pair's logits how relevant its document is, from 0 to 1.
    pub fn relevance(&self) -> Result<impl Fn(&[f32]) -> f64 + use<>> {
        let relevant = self.names.iter().position(|name| RELEVANT.iter().any(|it| name.eq_ignore_ascii_case(it)));
        let (relevant, other) = match (self.names.len(), relevant) {
            (1, _) => (0, None),
            (2, Some(label)) => (label, Some(1 - label)),
            _ => bail!(
                InvalidArgument,
                "the model tells {:.200} apart, and not how relevant a document is; use classify",
                self.names.join(", ")
            ),
        };
        Ok(move |logits: &[f32]| sigmoid(f64::from(logits[relevant] - other.map_or(0.0, |other| logits[other]))))
    }
}

/// The tokens whose logits are a decoder's scores.
pub struct AnswerTokens {
    /// For "yes", and for "no" if that counts too.
    pub ids: Vec<usize>,
    pub labels: Labels,
}

impl AnswerTokens {
    /// As a LogitScore module of sentence-transformers has them, or else those very words.
    pub async fn read(file: &ModelFile, location: &Location, tokenizer: &Tokenizer) -> Result<Self> {
        let ids = match modules(&file.path, location).await?.iter().find(|module| module.kind == "LogitScore") {
            Some(module) => {
                let keys = module.config(&file.path, location).await?;
                [keys.need("true_token_id")?].into_iter().chain(keys.get("false_token_id")?).collect()
            }
            None => {
                let lacks = |word| error!(Tokenizer, "the reranker's vocabulary has no token {word}");
                let id = |word| tokenizer.id(word).map(|id| id as usize).ok_or_else(|| lacks(word));
                vec![id("yes")?, id("no")?]
            }
        };
        let names = ["yes", "no"].into_iter().take(ids.len()).map(String::from).collect();
        Ok(Self { ids, labels: Labels { names, problem: Problem::SingleLabel } })
    }
}

fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}
