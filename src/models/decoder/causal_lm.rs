//! What every family starts from, and the parts of a decoder that they all share: its inputs, the loop over its
//! layers, positions, the KV cache and the output layer.

use std::cell::{Cell, RefCell};

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Expr, Graph, Math, Op, Penalties, Sampling, Symbol, dims, names};
use lanecast_nn::{self as nn, Angles, Attention, Heads, Keys, Normalizer, Rotary, Scope, StepPositions, Value};

use super::LmOutputs;
use crate::{Decoder, DraftHead, Head, InputEmbeddings, Options};

/// No table of positions is longer.
const MAX_POSITIONS: usize = 1 << 24;

/// A causal language model while its graph is built.
pub struct CausalLm<'a> {
    pub keys: Keys<'a>,
    /// The scope that has `embed_tokens`, `layers` and `norm`.
    pub weights: Scope<'a>,
    /// That of all the file's tensors.
    pub root: Scope<'a>,
    /// A drafter in files of its own, if one is wanted.
    pub assistant: Option<&'a CausalLm<'a>>,
    pub layers: usize,
    pub width: usize,
    /// The longest sequence that it was made for.
    context: usize,
    head: Scope<'a>,
    is_tied: bool,
    options: Options<'a>,
    switches: RefCell<Graph>,
    drafts: Cell<Option<DraftHead>>,
    layer_starts: RefCell<Vec<usize>>,
}

/// How M-RoPE shares out a head's pairs among time, height and width, with the usual `mrope_section`.
#[derive(Clone, Copy)]
pub enum Axes {
    InSections([usize; 3]),
    Interleaved([usize; 3]),
}

impl<'a> CausalLm<'a> {
    pub fn new(
        keys: Keys<'a>,
        [root, weights, head]: [Scope<'a>; 3],
        is_tied: bool,
        options: Options<'a>,
    ) -> Result<Self> {
        keys.refuse("is_causal", false)?;
        // With "vision", only the tokens of an image see ahead.
        const BIDIRECTIONAL: &str = "use_bidirectional_attention";
        match keys.get::<serde_json::Value>(BIDIRECTIONAL)? {
            Some(value) if value == true || value == "all" => return Err(keys.unsupported(BIDIRECTIONAL)),
            Some(value) if value != false && value != "vision" => {
                return Err(keys.invalid(BIDIRECTIONAL, "a boolean, all or vision"));
            }
            _ => {}
        }
        let layers = keys.count("num_hidden_layers", u32::MAX as usize)?;
        let context = keys.count("max_position_embeddings", u32::MAX as usize)?;
        let width = keys.need("hidden_size")?;
        Ok(Self {
            keys,
            weights,
            root,
            assistant: None,
            layers,
            width,
            context,
            head,
            is_tied,
            options,
            switches: RefCell::default(),
            drafts: Cell::new(None),
            layer_starts: RefCell::default(),
        })
    }

    pub fn trace(&self, build: fn(&CausalLm) -> Result<LmOutputs>) -> Result<Decoder> {
        let (graph, [tokens, hidden, logits]) = nn::trace_with(Graph::default(), || {
            let tokens = self.tokens()?;
            let LmOutputs { hidden, logits } = build(self)?;
            Ok([tokens.id(), hidden.id(), logits.id()])
        })?;
        // If it is unread, it is a copy of the embedding, or an embedder's.
        self.head.ignore("weight");
        // The layers after the last predict further tokens, and may not be wanted.
        let list = self.weights.at("layers");
        let end = self.layers.saturating_add(self.keys.or("num_nextn_predict_layers", 0)?).min(list.count());
        (self.layers..end).for_each(|index| list.index(index).ignore(""));
        Ok(Decoder {
            graph,
            tokens,
            logits,
            hidden: Some(hidden),
            context: self.context,
            switches: self.switches.take(),
            head: self.drafts.get(),
            layer_starts: self.layer_starts.take(),
            longest_image: self.input_embeddings().map_or(0, |given| given.most_tokens),
        })
    }

    /// `[1, new]`: the ids of a step's tokens.
    pub fn tokens(&self) -> Result<Value> {
        nn::input(names::TOKENS, DType::I32, &dims![1, Symbol::New])
    }

    /// The tokens' embeddings times `scale`, or those that an encoder gives in their place.
    pub fn embed(&self, scale: f32) -> Result<Value> {
        self.or_given(self.embed_ids(self.tokens()?)?.scaled(scale))
    }

    /// The tokens' `own` embeddings, or those that an encoder gives in their place.
    pub fn or_given(&self, own: Value) -> Result<Value> {
        let Some(given) = self.input_embeddings() else { return Ok(own) };
        let Self { width, layers, .. } = *self;
        let wide = given.width;
        ensure!(wide == width, InvalidModel, "the encoder's tokens are {wide} wide, and the decoder's {width}");
        let are_there = given.layers.iter().all(|&layer| layer < layers);
        ensure!(are_there, InvalidModel, "the vision encoder has features for more than the decoder's {layers} layers");
        nn::map_to(DType::F32, self.given_or(given, 0, own.expr())?)
    }

    pub fn embed_ids(&self, ids: Value) -> Result<Value> {
        nn::embedding(&self.weights.at("embed_tokens"), ids, self.width)
    }

    /// Whether a multi-token head among its own tensors is to be built.
    pub fn wants_own_head(&self) -> bool {
        matches!(self.options.head, Head::Own)
    }

    /// `[1, new]`: the token after each of a step's, which a multi-token head starts from.
    pub fn following_tokens(&self) -> Result<Value> {
        nn::input(names::FOLLOWING_TOKENS, DType::I32, &dims![1, Symbol::New])
    }

    /// `[1, rows]`: a head's guesses of the tokens `depth` after the following ones. It draws with the random numbers
    /// that the sampler will have there, so that it is right whenever the two distributions are close.
    pub fn guess(&self, logits: Value, depth: usize) -> Result<Value> {
        let settings = nn::input(names::SAMPLING, DType::F32, &dims![Sampling::LENGTH + Penalties::LENGTH])?;
        let settings = settings.slice(0, 0, Sampling::LENGTH)?;
        // Logits that are not finite give a negative id.
        nn::map(nn::op(Op::Sample { position: Dim::total() + depth }, &[logits, settings])?.unsqueeze(0)?.maximum(0))
    }

    /// Makes drafts of the guesses for each depth, as far as those are of scored tokens.
    pub fn draft(&self, guesses: &[Value]) -> Result<()> {
        let columns = guesses.iter().map(|&guess| scored(guess)?.transpose(&[1, 0]));
        let drafts = nn::concat(&columns.collect::<Result<Vec<_>>>()?, 1)?.id();
        self.drafts.set(Some(DraftHead { following: self.following_tokens()?.id(), drafts }));
        Ok(())
    }

    /// What an encoder gives for some tokens, if the model has one.
    pub fn input_embeddings(&self) -> Option<&InputEmbeddings> {
        self.options.input_embeddings
    }

    /// Passes `x` through all layers. `layer` gets each one's tensors and index.
    pub fn layers(&self, mut x: Value, layer: &mut dyn FnMut(&Scope, usize, Value) -> Result<Value>) -> Result<Value> {
        for index in 0..self.layers {
            // DeepStack adds further features of an image before some layers.
            if let Some(given) = self.input_embeddings() {
                for (part, _) in given.layers.iter().enumerate().filter(|(_, layer)| **layer == index) {
                    x = x + self.given_or(given, part + 1, 0.0.into())?;
                }
            }
            x = layer(&self.begin_layer(index), index, x)?;
        }
        Ok(x)
    }

    /// Gives that layer's tensors.
    pub fn begin_layer(&self, index: usize) -> Scope<'a> {
        self.layer_starts.borrow_mut().push(nn::node_count());
        self.weights.at("layers").index(index)
    }

    /// Applies the last norm and the output layer.
    pub fn finish(&self, norm: Normalizer, x: Value) -> Result<LmOutputs> {
        let hidden = norm.apply(&self.weights.at("norm"), x)?;
        Ok(LmOutputs { hidden, logits: self.logits(hidden)? })
    }

    pub fn logits(&self, hidden: Value) -> Result<Value> {
        let owner = if self.is_tied { &self.weights.at("embed_tokens") } else { &self.head };
        let [vocabulary, _] = owner.matrix_sizes("weight")?;
        let logits = nn::project(hidden, owner.matrix("weight", &[vocabulary, self.width])?)?;
        Ok(self.head.optional("bias", &[vocabulary])?.map_or(logits, |bias| logits + bias))
    }

    /// Causal attention with a KV cache. With a `window`, a token sees so many, itself included.
    pub fn attention(&self, heads: Heads, window: Option<usize>) -> Attention {
        Attention::new(heads).cached(self.options.cache).window(window.filter(|&window| window < self.context))
    }

    /// RoPE's angles for the tokens of a step.
    pub fn rope(&self, rotary: &Rotary) -> Result<Angles> {
        self.shifted_rope(rotary, None)
    }

    /// As `rope`, where an image's tokens have positions in height and width too: <https://arxiv.org/abs/2409.12191>
    pub fn mrope(&self, rotary: &Rotary, axes: Axes) -> Result<Angles> {
        if !self.input_embeddings().is_some_and(|given| given.have_axes) {
            return self.rope(rotary);
        }
        let (Axes::InSections(usual) | Axes::Interleaved(usual)) = axes;
        let [time, down, across] = rotary.sections.unwrap_or(usual);
        let column = |pair: usize| match axes {
            Axes::InSections(_) => 1 + usize::from(pair >= time) + usize::from(pair >= time.saturating_add(down)),
            Axes::Interleaved(_) if pair / 3 < [0, down, across][pair % 3] => 1 + pair % 3,
            Axes::Interleaved(_) => 1,
        };
        let columns = (0..rotary.pairs()).map(|pair| Dim::from(column(pair)).into()).collect();
        let columns = nn::numbers(DType::I32, &[rotary.pairs()], columns)?;
        self.shifted_rope(rotary, Some(self.position_id(columns.at([Expr::index(2)]))?))
    }

    /// `shift` is added to each position.
    pub fn shifted_rope(&self, rotary: &Rotary, shift: Option<Expr>) -> Result<Angles> {
        let is_longer_than = &|tokens| self.is_longer_than(tokens);
        rotary.step(&StepPositions { context: self.most_tokens(), shift, is_longer_than })
    }

    /// Of a sequence.
    pub fn most_tokens(&self) -> usize {
        self.options.context.min(self.context).min(MAX_POSITIONS)
    }

    /// One or zero. It is a switch, so that all chunks of a prompt agree.
    fn is_longer_than(&self, tokens: usize) -> Result<Value> {
        let is_longer = Expr::from(Dim::total()).greater(tokens as i32).select(1, 0);
        let mut switches = Graph::default();
        let switch = switches.tabulate(DType::I32, &[], is_longer)?;
        switches.output(names::switch(0), switch);
        self.switches.replace(switches);
        nn::input(names::switch(0), DType::I32, &[])
    }

    /// One column of [`names::POSITION_IDS`], for token `Expr::index(1)`.
    pub fn position_id(&self, column: impl Into<Expr>) -> Result<Expr> {
        Ok(self.position_ids()?.at([0.into(), Expr::index(1), column.into()]))
    }

    fn position_ids(&self) -> Result<Value> {
        nn::input(names::POSITION_IDS, DType::I32, &dims![1, Symbol::New, 5])
    }

    /// One `part` of what the encoder gives, for the tokens that it gives.
    fn given_or(&self, given: &InputEmbeddings, part: usize, otherwise: Expr) -> Result<Expr> {
        let is_given = self.position_ids()?.slice(2, 0, 1)?;
        let all = nn::input(names::INPUT_EMBEDDINGS, DType::F32, &dims![1, Symbol::New, given.all()])?;
        Ok(is_given.select(all.slice(2, part * self.width, self.width)?, otherwise))
    }
}

/// The rows of `[1, tokens, ..]` whose logits are wanted.
pub fn scored(x: Value) -> Result<Value> {
    x.slice(1, x.size(1) - Symbol::Scored, Symbol::Scored)
}
