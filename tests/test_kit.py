"""The kit of scripts/pack, with stand-ins for the two binaries, and the browser that its benchmark drives."""

import os
import shutil
import subprocess
import sys

import pytest

from bench import browser
from bench.kit.__main__ import Stage, run
from bench.results import Problem
from bench.server import serve
from support.browser import chromium
from support.cli import ROOT, TIMEOUT


def test_a_kit_in_parts_runs_its_stages_and_tells_what_is_missing(tmp_path):
    def there(*arguments):
        command = [sys.executable, kit / "run", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    kit, built = tmp_path / "kit", {"LANECAST": shutil.which("echo"), "LANECAST_TESTS": shutil.which("false")}
    built["LANECAST_PACKAGE"] = str(ROOT / "tests/pages")
    pack = [ROOT / "scripts/pack", "--split", "100K", "kit", "lanecast"]
    subprocess.run(pack, cwd=tmp_path, env=os.environ | built, check=True, timeout=TIMEOUT)
    parts = sorted(kit.glob("lanecast.*"))
    assert len(parts) > 10

    aside = parts[3].rename(tmp_path / "aside")
    assert "not one whole set" in there("check").stderr
    aside.rename(parts[3])
    passed = there("check", "--", "--baseline")
    assert (passed.returncode, "\ndevices --check --baseline\n" in passed.stdout) == (0, True)
    failed = there("kernels", "browser", "check")
    endings = [line.partition(" s  ")[2].partition(":")[0] for line in failed.stdout.splitlines()[-3:]]
    assert (failed.returncode, endings) == (1, ["failed with status 1", "cannot run", "done"])


def test_a_stage_is_stopped_at_its_limit():
    assert run(Stage("", 600, ["sleep"]), ["600"], 0) == "stopped after 0 s"


@pytest.mark.parametrize(
    ("script", "answer"),
    [
        ("await post(JSON.stringify({ sum: job.term + 1 }))", "'sum': 3"),
        ("post(); await fetch('index.html'); location = 'about:blank'", "failed: the page crashed"),
    ],
    ids=["answers", "goes"],
)
def test_a_page_that_answers_or_goes(tmp_path, script, answer):
    (tmp_path / "index.html").write_text(f"""<script type="module">
    const job = JSON.parse(decodeURIComponent(location.hash.slice(1)));
    const post = (body) => fetch(job.mailbox, {{ method: 'POST', body }});
    {script}
    </script>""")
    with serve(page=tmp_path) as server:
        try:
            outcome = browser.Chromium(chromium(), ["--disable-back-forward-cache"], server, 120).run({"term": 2})
        except Problem as problem:
            outcome = problem
    assert answer in str(outcome)
