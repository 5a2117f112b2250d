//! Audio: decoding a file as it arrives, resampling it, and the log-mel features that models take.

#[cfg(any(not(target_arch = "wasm32"), feature = "codecs"))]
mod codec;
#[cfg(any(not(target_arch = "wasm32"), feature = "codecs"))]
mod compressed;
mod features;
mod mel;
mod resample;
pub mod wav;

pub use features::{FeatureExtractor, HOP_LENGTH, SAMPLE_RATE};
use futures::stream::{self, LocalBoxStream, StreamExt};
use lanecast_base::{Error, Result, ensure, error};
pub use resample::Resampler;

/// Each costs a new filter.
const MAX_RATE_CHANGES: usize = 1000;

/// The bytes by which `starts_file` knows one.
const SIGNATURE_BYTES: usize = 12;

/// The bytes of a file, in chunks of any size.
pub type Upload = LocalBoxStream<'static, Result<Vec<u8>>>;

pub fn upload_of(file: Vec<u8>) -> Upload {
    stream::iter([Ok(file)]).boxed_local()
}

/// A file, or several joined end to end, that is decoded a little at a time, to one channel at the wanted rate.
pub struct Recording {
    bytes: ByteStream,
    decoder: AnyDecoder,
    rate: usize,
    /// `None` before the first sample.
    resampler: Option<Resampler>,
    rate_changes: usize,
}

enum AnyDecoder {
    Wav(wav::WavDecoder),
    #[cfg(any(not(target_arch = "wasm32"), feature = "codecs"))]
    Compressed(Box<compressed::CompressedDecoder>),
}

/// Some samples of one channel.
struct Decoded {
    samples: Vec<f32>,
    rate: usize,
}

/// What has arrived of a file, and is not yet decoded.
struct ByteStream {
    upload: stream::Fuse<Upload>,
    arrived: Vec<u8>,
    taken: usize,
}

impl Recording {
    /// Reads the header.
    pub async fn open(upload: Upload, rate: usize) -> Result<Self> {
        let mut bytes = ByteStream { upload: upload.fuse(), arrived: Vec::new(), taken: 0 };
        ensure!(!bytes.at_least(1).await?.is_empty(), InvalidAudio, "the audio is empty");
        let decoder = AnyDecoder::open(&mut bytes).await?;
        Ok(Self { bytes, decoder, rate, resampler: None, rate_changes: 0 })
    }

    /// Adds some more samples. `false` if they were the last.
    pub async fn read(&mut self, samples: &mut Vec<f32>) -> Result<bool> {
        let Some(Decoded { samples: more, rate }) = self.next_decoded().await? else {
            let resampler = self.resampler.as_mut().ok_or_else(|| error!(InvalidAudio, "the audio has no samples"))?;
            return resampler.finish(samples).map(|()| false);
        };
        // Some floats are on the scale of 16-bit integers, but none that is sound is larger.
        ensure!(more.iter().all(|sample| sample.abs() <= 65536.0), InvalidAudio, "a sample is not a number, or huge");
        if let Some(mut resampler) = self.resampler.take_if(|resampler| resampler.from_rate != rate) {
            self.rate_changes += 1;
            ensure!(self.rate_changes <= MAX_RATE_CHANGES, InvalidAudio, "the audio's sample rate keeps changing");
            resampler.finish(samples)?;
        }
        let resampler = match &mut self.resampler {
            Some(resampler) => resampler,
            none => none.insert(Resampler::new(rate, self.rate)?),
        };
        resampler.push(&more, samples).map(|()| true)
    }

    async fn next_decoded(&mut self) -> Result<Option<Decoded>> {
        loop {
            match self.decoder.read(&mut self.bytes).await? {
                Some(decoded) if decoded.samples.is_empty() => {}
                None if self.bytes.skip_to_next_file().await? => {
                    self.decoder = AnyDecoder::open(&mut self.bytes).await?
                }
                decoded => return Ok(decoded),
            }
        }
    }

    /// The samples of `file`. It stops as soon as it has over `limit`.
    pub async fn decode(file: &[u8], rate: usize, limit: usize) -> Result<Vec<f32>> {
        let mut recording = Self::open(upload_of(file.into()), rate).await?;
        let mut samples = Vec::new();
        while recording.read(&mut samples).await? && samples.len() <= limit {}
        Ok(samples)
    }
}

impl AnyDecoder {
    async fn open(bytes: &mut ByteStream) -> Result<Self> {
        match wav::WavDecoder::open(bytes).await? {
            Some(decoder) => Ok(Self::Wav(decoder)),
            #[cfg(any(not(target_arch = "wasm32"), feature = "codecs"))]
            None => Ok(Self::Compressed(compressed::CompressedDecoder::open(bytes).await?.into())),
            // The package has a page's Web Audio, or Node's codecs, turn all else into WAV first.
            #[cfg(all(target_arch = "wasm32", not(feature = "codecs")))]
            None => Err(error!(
                InvalidAudio,
                "the audio is not a WAV of integers or floats, and a worker cannot decode other kinds"
            )),
        }
    }

    /// `None` at the end.
    async fn read(&mut self, bytes: &mut ByteStream) -> Result<Option<Decoded>> {
        match self {
            Self::Wav(decoder) => decoder.read(bytes).await,
            #[cfg(any(not(target_arch = "wasm32"), feature = "codecs"))]
            Self::Compressed(decoder) => decoder.read(bytes).await,
        }
    }
}

impl ByteStream {
    /// Fewer only at the file's end.
    async fn at_least(&mut self, count: usize) -> Result<&[u8]> {
        while self.arrived.len() - self.taken < count
            && let Some(chunk) = self.upload.next().await
        {
            self.arrived.drain(..std::mem::take(&mut self.taken));
            self.arrived.extend(chunk?);
        }
        Ok(&self.arrived[self.taken..])
    }

    #[cfg(any(not(target_arch = "wasm32"), feature = "codecs"))]
    fn take_all(&mut self) -> Vec<u8> {
        self.arrived.drain(..std::mem::take(&mut self.taken));
        std::mem::take(&mut self.arrived)
    }

    /// Tells whether there is one.
    async fn skip_to_next_file(&mut self) -> Result<bool> {
        loop {
            let arrived = self.at_least(SIGNATURE_BYTES).await?;
            let Some(last) = arrived.len().checked_sub(SIGNATURE_BYTES) else { return Ok(false) };
            let next = arrived.windows(SIGNATURE_BYTES).position(starts_file);
            self.taken += next.unwrap_or(last + 1);
            if next.is_some() {
                return Ok(true);
            }
        }
    }
}

/// Of a WAV, a FLAC or a WebM. Their decoders stop at the next such file, and those of other formats go on into it.
fn starts_file(signature: &[u8]) -> bool {
    matches!(
        signature,
        [b'R', b'I', b'F', b'F', .., b'W', b'A', b'V', b'E']
            | [b'f', b'L', b'a', b'C', _, 0, 0, 34, ..]
            // EBML's header, with a length of one byte or of eight.
            | [0x1a, 0x45, 0xdf, 0xa3, _, 0x42, 0x86, 0x81, ..]
            | [0x1a, 0x45, 0xdf, 0xa3, 1, 0, 0, 0, ..]
    )
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(InvalidAudio, "the audio cannot be decoded: {cause}")
}

fn downmix(interleaved: &[f32], channels: usize) -> Vec<f32> {
    interleaved.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32).collect()
}
