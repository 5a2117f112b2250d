//! FLAC, MP3, Ogg Vorbis and the rarer kinds of WAV, by symphonia.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::errors::Error as Cause;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSourceStream, ReadOnlySource};

use super::{Bytes, damaged, mono};
use crate::error::{Error, Result, ensure, error};

/// symphonia cannot wait for bytes, so it always has this many. No header with its cover art is larger.
const AHEAD: usize = 16 << 20;

pub struct Decoder {
    queue: Queue,
    reader: Box<dyn FormatReader>,
    codec: Box<dyn AudioDecoder>,
    track: u32,
    rate: u32,
    /// How many samples must still come. Only FLAC's header tells that exactly.
    owed: u64,
    /// A WAV whose header has no length ends with its bytes.
    is_streamed: bool,
}

#[derive(Clone, Default)]
struct Queue(Arc<Mutex<VecDeque<u8>>>);

impl Decoder {
    /// With the sample rate.
    pub async fn open(bytes: &mut Bytes) -> Result<(Self, usize)> {
        let start = bytes.at_least(8).await?;
        // The probe would find an MP3 frame in any long enough file.
        let is_known = matches!(start, [0xff, 0xe0..=0xff, ..])
            || [&b"fLaC"[..], b"OggS", b"ID3", b"RIFF"].iter().any(|magic| start.starts_with(magic));
        ensure!(is_known, InvalidAudio, "the audio is not WAV, FLAC, MP3 or Ogg Vorbis");
        let (is_flac, is_streamed) = (start.starts_with(b"fLaC"), start.starts_with(b"RIFF\xff\xff\xff\xff"));
        let queue = Queue::default();
        queue.fill(bytes).await?;
        let source = MediaSourceStream::new(Box::new(ReadOnlySource::new(queue.clone())), Default::default());
        let reader =
            symphonia::default::get_probe().probe(&Default::default(), source, Default::default(), Default::default());
        let reader = reader.map_err(failure)?;
        let track = reader.default_track(TrackType::Audio).ok_or_else(|| damaged("it has no sound"))?;
        let settings = track.codec_params.as_ref().and_then(|it| it.audio());
        let settings = settings.ok_or_else(|| failure(Cause::Unsupported("its codec")))?;
        let codec = symphonia::default::get_codecs().make_audio_decoder(settings, &Default::default());
        let (rate, owed) = (settings.sample_rate.unwrap_or(0), track.num_frames.filter(|_| is_flac).unwrap_or(0));
        let (codec, track) = (codec.map_err(failure)?, track.id);
        Ok((Self { queue, reader, codec, track, rate, owed, is_streamed }, rate as usize))
    }

    /// One packet. `None` at the end.
    pub async fn read(&mut self, bytes: &mut Bytes) -> Result<Option<Vec<f32>>> {
        self.queue.fill(bytes).await?;
        let packet = match self.reader.next_packet() {
            Err(Cause::IoError(_)) if self.is_streamed => None,
            packet => packet.map_err(failure)?,
        };
        let Some(packet) = packet else {
            return if self.owed > 0 { Err(damaged("a part of it is missing")) } else { Ok(None) };
        };
        let mut samples = Vec::new();
        if packet.track_id != self.track {
            return Ok(Some(samples));
        }
        let decoded = self.codec.decode(&packet).map_err(failure)?;
        ensure!(decoded.spec().rate() == self.rate, InvalidAudio, "the audio's sample rate changes on the way");
        decoded.copy_to_vec_interleaved(&mut samples);
        self.owed = self.owed.saturating_sub(decoded.frames() as u64);
        Ok(Some(mono(&samples, decoded.num_planes().max(1))))
    }
}

fn failure(cause: Cause) -> Error {
    match cause {
        Cause::Unsupported(what) => error!(InvalidAudio, "the audio is not WAV, FLAC, MP3 or Ogg Vorbis ({what})"),
        Cause::IoError(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => damaged("it is cut short"),
        cause => damaged(cause),
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn fill(&self, bytes: &mut Bytes) -> Result<()> {
        let lacking = AHEAD.saturating_sub(self.lock().len());
        let arrived = bytes.at_least(lacking).await?;
        let count = arrived.len().min(lacking);
        self.lock().extend(&arrived[..count]);
        bytes.taken += count;
        Ok(())
    }
}

impl Read for Queue {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.lock().read(buffer)
    }
}
