//! Runs an audio encoder, a piece of a recording at a time.

use std::rc::Rc;

use async_trait::async_trait;
use lanecast_base::{Reporter, Result, ensure, parts};
use lanecast_io::format::ModelFile;
use lanecast_io::source::{Location, Store};
use lanecast_ir::{Dim, Graph, Symbol};
use lanecast_media::audio::Recording;
use lanecast_media::image::Size;
use lanecast_models::audio::encoder::{AudioEncoder, AudioPiece, FAMILIES, MORE_FAMILIES};
use lanecast_models::audio::speech::VoiceEncoder;
use lanecast_models::{InputEmbeddings, Shelf};
use lanecast_onnx::Check;
use lanecast_text::{Embeddings, MediaTokens, Passage};
use tokio::sync::Mutex;

use super::mmproj::open_alone;
use super::run::{run, with_sum};
use super::{MediaEncoder, Modality, check_room};
use crate::task::traces::{SizedTraces, Sizes, Traceable};
use crate::task::{LoadOptions, speak};

/// Its samples and features are held whole.
const MAX_MINUTES: usize = 30;

pub async fn open(file: &ModelFile, location: &Location) -> Result<Option<Box<dyn MediaEncoder>>> {
    let open =
        async |families| Ok(AudioEncoder::open(families, file, location).await?.map(|model| Box::new(model) as _));
    match AudioEncoder::shelf(file, location).await? {
        Some(Shelf::Usual) => parts::multimodal(async || open(FAMILIES).await).await,
        Some(Shelf::More) => parts::more_multimodal(async || open(MORE_FAMILIES).await).await,
        None => Ok(None),
    }
}

/// What an audio encoder hands its decoder for a recording, and how wide each token of that is. The encoder of a
/// speech synthesizer is that of its voices.
pub async fn encode_audio(
    location: &Location,
    audio: &[u8],
    options: &LoadOptions,
    store: Rc<dyn Store>,
    reporter: &Reporter,
) -> Result<(Vec<f32>, usize)> {
    let file = open_alone(location, reporter).await?;
    if let Some(encoder) = VoiceEncoder::open(&file)? {
        let voice = speak::encode_voice(&encoder, audio, options, store, reporter).await?;
        return location.keep().await.map(|()| voice);
    }
    Modality::Audio.encode_alone((&file, location), audio, options, store, reporter).await
}

#[async_trait(?Send)]
impl MediaEncoder for AudioEncoder {
    fn template_tokens(&self) -> MediaTokens {
        MediaTokens { part: "audio", placeholder: self.family.placeholder, around: self.family.around }
    }

    fn row_token(&self) -> &'static str {
        self.family.placeholder
    }

    fn special_tokens(&self) -> Vec<String> {
        self.family.special_tokens.map(String::from).into()
    }

    fn input_embeddings(&self, _: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings::plain(self.width))
    }

    fn weight_bytes(&self) -> Result<u64> {
        Ok(AudioEncoder::build(self)?.weight_bytes())
    }

    fn passages(&self, [_, tokens]: Size, _: usize, _: usize) -> Vec<Passage> {
        let [before, after] = self.family.special_tokens.map(|token| Passage::Text(token.into()));
        vec![before, Passage::Sound(tokens), after]
    }

    async fn measure(&self, file: &[u8]) -> Result<Size> {
        Ok([1, tokens(&pieces(self, file).await?)])
    }

    async fn prepare(&self, traces: &mut SizedTraces) -> Result<()> {
        traces.prepare(self, [self.usual_size(), 1]).await
    }

    async fn encode(&self, traces: &Mutex<SizedTraces>, file: &[u8], room: usize) -> Result<(Size, Embeddings)> {
        let pieces = pieces(self, file).await?;
        let all = tokens(&pieces);
        check_room(all, room)?;
        let mut runs = Vec::new();
        for AudioPiece { inputs, size, tokens } in pieces {
            let mut traces = traces.lock().await;
            // The one trace must not be made for a short piece, whose kernels would not suit the others.
            self.prepare(&mut traces).await?;
            runs.push((run(&mut traces, self, [size, 1], &inputs).await?.data, 0..tokens));
        }
        Ok(([1, all], Embeddings::new(self.width, runs)))
    }
}

#[async_trait(?Send)]
impl Traceable for AudioEncoder {
    fn shapes(&self, _: Sizes) -> Vec<[Dim; 2]> {
        vec![[Symbol::Free(0).into(), Dim::ONE]]
    }

    async fn build(&self, _: Graph, _: &[Dim; 2]) -> Result<(Graph, Vec<Check>)> {
        with_sum(AudioEncoder::build(self)?)
    }
}

async fn pieces(encoder: &AudioEncoder, file: &[u8]) -> Result<Vec<AudioPiece>> {
    let rate = encoder.family.sample_rate;
    let most = MAX_MINUTES * 60 * rate;
    let samples = Recording::decode(file, rate, most).await?;
    ensure!(samples.len() <= most, InvalidAudio, "it is longer than {MAX_MINUTES} minutes");
    let pieces = encoder.pieces(&samples);
    ensure!(!pieces.is_empty(), InvalidAudio, "it has {} samples, which are too few for a token", samples.len());
    Ok(pieces)
}

fn tokens(pieces: &[AudioPiece]) -> usize {
    pieces.iter().map(|piece| piece.tokens).sum()
}
