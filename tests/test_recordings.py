"""Sound files as recorders, phones and `cat` leave them, against what ffmpeg decodes."""

import json
import struct
import subprocess

import numpy as np
import pytest

from support.audio import case
from support.browser import run
from support.cli import TIMEOUT
from support.recorded import whole_error
from support.sound import RATE, ffmpeg, wav
from support.whisper import write_whisper

# The samples of one row of the encoder's output.
ROW = 640
# No two stretches of these are alike.
AT = np.arange(24 * ROW)
FIRST, SECOND = (0.4 * np.sin(AT * pitch + 30 * np.sin(AT / 1700)) for pitch in (0.06, 0.11))
TAG = b"TAG" + b"a title".ljust(125, b"\0")


class Sounds:
    def __init__(self, lanecast):
        self.lanecast, self.folder = lanecast, lanecast.folder
        self.model = case("gemma4ua").write(self.folder / "model")
        self.whisper = write_whisper(self.folder / "site/whisper", case("whisper"))

    def ffmpeg(self, *words):
        command = ["ffmpeg", "-v", "fatal", "-y", *words]
        return subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT).stdout

    def made(self, samples, options):
        """By a writer that can seek, so the headers have lengths."""
        (self.folder / "in.wav").write_bytes(wav(samples))
        self.ffmpeg("-i", "in.wav", *options.split(), "made")
        return (self.folder / "made").read_bytes()

    def reference(self, file):
        (self.folder / "file").write_bytes(file)
        mean = f"aresample={RATE}:rematrix_maxval=1:ochl=mono"
        return np.frombuffer(self.ffmpeg("-i", "file", "-af", mean, "-f", "f32le", "-"), np.float32)

    def heard(self, file):
        """This encoder is a projection of the samples themselves."""
        (self.folder / "file").write_bytes(file)
        return self.lanecast.encode(self.model, "--audio", "file", "--backend", "cpu")

    def seconds(self, file):
        (self.folder / "file").write_bytes(file)
        output = self.lanecast.output("transcribe", self.whisper, "file", "--format", "json", "--backend", "cpu")
        return json.loads(output)["duration"]

    def check(self, file, samples):
        """Some containers tell of padding at their end in ways that only ffmpeg reads."""
        got, want = self.heard(file), self.heard(wav(samples))
        assert abs(len(got) - len(want)) <= 1
        rows = min(len(got), len(want)) - 1
        assert whole_error(got[1:rows], want[1:rows]) < 5e-2


@pytest.fixture
def sounds(lanecast, site):
    return Sounds(lanecast)


VIDEO = "-f lavfi -i testsrc=size=32x32:duration=1 -map 1 -map 0"
KINDS = {
    "m4a": "-ar 44100 -ac 2 -f ipod",
    "m4a with its index first": "-ar 48000 -movflags faststart -f ipod",
    "alac": "-c:a alac -f ipod",
    "video": f"{VIDEO} -ar 48000 -f mp4",
    "quicktime": f"{VIDEO} -ar 48000 -f mov",
    "fragments of opus": "-c:a libopus -movflags empty_moov+delay_moov -frag_duration 200000 -f mp4",
    "fragments of aac": "-ar 48000 -movflags empty_moov -frag_duration 200000 -f mp4",
    "aac": "-ar 44100 -f adts",
    "aiff": "-f aiff",
    "opus": "-ac 2 -ar 48000 -f opus",
    "opus for speech": "-b:a 12k -application voip -f opus",
    "hybrid opus": "-ar 48000 -b:a 24k -application voip -frame_duration 60 -f opus",
    "webm": "-f webm",
    "live webm": "-live 1 -cluster_time_limit 200 -f webm",
    "webm video": f"{VIDEO} -c:v libvpx -f webm",
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_phones_and_browsers_record(sounds, kind):
    file = sounds.made(FIRST, KINDS[kind])
    sounds.check(file, sounds.reference(file))


COVER = "-f lavfi -i nullsrc=size=200x200:duration=0.04,geq=random(1)*255 -map 0 -map 1 -c:v mjpeg"
JOINED = {
    "mp3": ("-f mp3", "-f mp3"),
    "mp3 without tags": ("-id3v2_version 0 -f mp3", "-id3v2_version 0 -f mp3"),
    "mp3 with a cover": ("-write_id3v1 1 -metadata title=a -f mp3", f"{COVER} -f mp3"),
    "mp3 of two rates": ("-f mp3", "-ar 48000 -ac 2 -f mp3"),
    # ffmpeg trims a file of one page wrongly.
    "vorbis": ("-page_duration 100000 -f ogg", "-page_duration 100000 -ar 48000 -ac 2 -f ogg"),
    "webm": ("-c:a libvorbis -f webm", "-c:a libvorbis -live 1 -f webm"),
    "opus": ("-f opus", "-ac 2 -f opus"),
    "flac": ("-f flac", "-ar 48000 -ac 2 -f flac"),
    "wav": ("-f wav", "-ar 48000 -f wav"),
    "wav of µ-law": ("-c:a pcm_mulaw -f wav", "-c:a pcm_mulaw -f wav"),
}


@pytest.mark.parametrize("kind", JOINED)
def test_files_joined_end_to_end_are_heard_whole(sounds, kind):
    files = [sounds.made(samples, options) for samples, options in zip([FIRST, SECOND], JOINED[kind], strict=True)]
    sounds.check(b"".join(files), np.concatenate([sounds.reference(file) for file in files]))


def with_word(file, after, offset, word):
    at = file.index(after) + offset
    return file[:at] + word + file[at + len(word) :]


def cut(file):
    return file[: len(file) * 3 // 4]


def scratched(file):
    return file[: len(file) // 2] + bytes(300) + file[len(file) // 2 + 300 :]


FLAWS = {
    **{f"cut {kind}": (f"-f {kind}", cut) for kind in ["wav", "flac", "mp3", "webm", "aiff"]},
    "cut ogg": ("-page_duration 100000 -f ogg", cut),
    "cut m4a": ("-movflags faststart -f ipod", cut),
    "cut fragments": ("-movflags empty_moov -frag_duration 500000 -f mp4", cut),
    "m4a of length 0": ("-movflags faststart -f ipod", lambda it: with_word(it, b"mdat", -4, bytes(4))),
    "webm before junk": ("-live 1 -f webm", lambda it: it + bytes(99)),
    "cut µ-law": ("-c:a pcm_mulaw -f wav", cut),
    "wav of length 0": ("-f wav", lambda it: with_word(it, b"data", 4, bytes(4))),
    "µ-law of length 0": ("-c:a pcm_mulaw -f wav", lambda it: with_word(it, b"data", 4, bytes(4))),
    "µ-law in a short RIFF": ("-c:a pcm_mulaw -f wav", lambda it: with_word(it, b"RIFF", 4, b"\x24\0\0\0")),
    "flac that claims less": ("-f flac", lambda it: with_word(it, b"fLaC", 22, struct.pack(">I", 999))),
    "flac that claims more": ("-f flac", lambda it: with_word(it, b"fLaC", 22, struct.pack(">I", 99999))),
    "flac with tags": ("-f flac", lambda it: b"ID3\3\0\0\0\0\0\x20" + bytes(32) + it + TAG),
    "mp3 after junk": ("-id3v2_version 0 -f mp3", lambda it: bytes(777) + it),
    "mp3 that starts in a frame": ("-write_xing 0 -f mp3", lambda it: it[500:]),
    "mp3 that claims less": ("-ar 44100 -f mp3", lambda it: with_word(it, b"Info", 8, struct.pack(">I", 9))),
    "scratched mp3": ("-ar 44100 -f mp3", scratched),
    "ogg with a tag": ("-f ogg", lambda it: it + TAG),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_file_with_a_flaw_is_as_long_as_ffmpeg_finds(sounds, flaw):
    """Within two frames of an MP3, of which decoders drop different ones."""
    options, spoil = FLAWS[flaw]
    file = spoil(sounds.made(np.tile(FIRST, 3), options))
    assert sounds.seconds(file) == pytest.approx(len(sounds.reference(file)) / RATE, abs=0.08)


@pytest.mark.parametrize("kind", ["mp3", "webm"])
def test_joined_files_that_have_no_lengths(sounds, kind):
    files = [ffmpeg(wav(FIRST), f"-f {kind}"), ffmpeg(wav(SECOND), f"-ar 48000 -ac 2 -f {kind}")]
    want = sum(len(sounds.reference(file)) for file in files) / RATE
    assert sounds.seconds(b"".join(files)) == pytest.approx(want, abs=0.08)


def test_what_a_browser_records(sounds, page):
    script = """
    const context = new AudioContext();
    const [tone, sink] = [new OscillatorNode(context), new MediaStreamAudioDestinationNode(context)];
    tone.connect(sink);
    tone.start();
    return Promise.all(kinds.map(async (mimeType) => {
      const [recorder, parts] = [new MediaRecorder(sink.stream, { mimeType }), []];
      recorder.ondataavailable = ({ data }) => {
        if (data.size && parts.push(data) === 4) recorder.stop();
      };
      recorder.start(200);
      await new Promise((resolve) => recorder.addEventListener('stop', resolve));
      return [...new Uint8Array(await new Blob(parts).arrayBuffer())];
    }));
    """
    page.mouse.click(0, 0)
    for file in map(bytes, run(page, script, kinds=["audio/webm", "audio/mp4"])):
        want = len(sounds.reference(file)) / RATE
        assert want > 0.2
        assert sounds.seconds(file) == pytest.approx(want, abs=0.03)


def test_a_page_hears_joined_and_cut_files_whole(sounds, page, site):
    script = """
    const { create } = (await load('/whisper/model.safetensors', { backend: 'cpu' })).audio.transcriptions;
    const seconds = [];
    for (const file of files) seconds.push((await create({ file, response_format: 'verbose_json' })).duration);
    return seconds;
    """
    files = {f"/two.{kind}": sounds.made(FIRST, f"-f {kind}") * 2 for kind in ["mp3", "wav"]}
    files["/cut.wav"] = cut(wav(FIRST))
    for name, file in files.items():
        (site / name[1:]).write_bytes(file)
    want = [count * len(FIRST) / RATE for count in (2, 2, 0.75)]
    assert run(page, script, files=list(files)) == pytest.approx(want, abs=0.15)
