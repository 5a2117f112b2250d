//! Sound: decoding it as it arrives, resampling it, and the features that models take of it.

#[cfg(not(target_arch = "wasm32"))]
mod compressed;
mod features;
mod mel;
mod resample;
pub mod wav;

use futures::stream::{self, LocalBoxStream, StreamExt};

use crate::error::{Error, Result, ensure, error};
pub use features::{Features, HOP, RATE};
use resample::Resampler;

/// The bytes of a file, in pieces of any size.
pub type Upload = LocalBoxStream<'static, Result<Vec<u8>>>;

pub fn upload_of(file: Vec<u8>) -> Upload {
    stream::iter([Ok(file)]).boxed_local()
}

/// A file that is decoded a little at a time, to one channel at the wanted rate.
pub struct Recording {
    bytes: Bytes,
    decoder: Decoder,
    resampler: Resampler,
    is_empty: bool,
}

enum Decoder {
    Wav(wav::Decoder),
    #[cfg(not(target_arch = "wasm32"))]
    Compressed(compressed::Decoder),
}

/// What has arrived of a file, and is not yet decoded.
struct Bytes {
    upload: stream::Fuse<Upload>,
    arrived: Vec<u8>,
    taken: usize,
}

impl Recording {
    /// Reads the header.
    pub async fn open(upload: Upload, rate: usize) -> Result<Self> {
        let mut bytes = Bytes { upload: upload.fuse(), arrived: Vec::new(), taken: 0 };
        ensure!(!bytes.at_least(1).await?.is_empty(), InvalidAudio, "the audio is empty");
        let (decoder, own_rate) = match wav::Decoder::open(&mut bytes).await? {
            Some((decoder, rate)) => (Decoder::Wav(decoder), rate),
            None => other_decoder(&mut bytes).await?,
        };
        Ok(Self { bytes, decoder, resampler: Resampler::new(own_rate, rate)?, is_empty: true })
    }

    /// Adds some more samples. `false` if they were the last.
    pub async fn read(&mut self, samples: &mut Vec<f32>) -> Result<bool> {
        let more = match &mut self.decoder {
            Decoder::Wav(decoder) => decoder.read(&mut self.bytes).await?,
            #[cfg(not(target_arch = "wasm32"))]
            Decoder::Compressed(decoder) => decoder.read(&mut self.bytes).await?,
        };
        let Some(more) = more else {
            ensure!(!self.is_empty, InvalidAudio, "the audio has no samples");
            return self.resampler.finish(samples).map(|()| false);
        };
        // Some floats are on the scale of 16-bit integers, but none that is sound is larger.
        ensure!(more.iter().all(|sample| sample.abs() <= 65536.0), InvalidAudio, "a sample is not a number, or huge");
        self.is_empty &= more.is_empty();
        self.resampler.push(&more, samples).map(|()| true)
    }

    /// The samples of `file`. It stops as soon as it has over `most`.
    pub async fn decode(file: &[u8], rate: usize, most: usize) -> Result<Vec<f32>> {
        let (mut recording, mut samples) = (Self::open(upload_of(file.into()), rate).await?, Vec::new());
        while recording.read(&mut samples).await? && samples.len() <= most {}
        Ok(samples)
    }
}

#[cfg(not(target_arch = "wasm32"))]
async fn other_decoder(bytes: &mut Bytes) -> Result<(Decoder, usize)> {
    compressed::Decoder::open(bytes).await.map(|(decoder, rate)| (Decoder::Compressed(decoder), rate))
}

/// The package has a page's Web Audio turn all else into WAV first.
#[cfg(target_arch = "wasm32")]
async fn other_decoder(_: &mut Bytes) -> Result<(Decoder, usize)> {
    Err(error!(InvalidAudio, "the audio is not a WAV of integers or floats, and only a page can decode other kinds"))
}

impl Bytes {
    /// Fewer only at the file's end.
    async fn at_least(&mut self, count: usize) -> Result<&[u8]> {
        while self.arrived.len() - self.taken < count
            && let Some(piece) = self.upload.next().await
        {
            self.arrived.drain(..std::mem::take(&mut self.taken));
            self.arrived.extend(piece?);
        }
        Ok(&self.arrived[self.taken..])
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(InvalidAudio, "the audio cannot be decoded: {cause}")
}

fn mono(interleaved: &[f32], channels: usize) -> Vec<f32> {
    interleaved.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32).collect()
}
