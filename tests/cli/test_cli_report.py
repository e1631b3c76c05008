"""`engram run --report`, as a browser sees it."""

import re
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from support.browser import chromium
from support.command import engram, engram_error
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MARKUP = '</span><script>document.title="run"</script><img src=x>&amp;'
TEXTS = [" naïve", " 猫", MARKUP, "<|end|>"]


class Page(HTMLParser):
    """The tags of a page, and each token's gate and text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.gates, self.texts, self._in_token = set(), [], [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if gate := re.fullmatch(r"--gate:(.*)", dict(attributes).get("style", "")):
            self.gates.append(float(gate[1]))
            self.texts.append("")
            self._in_token = True

    def handle_endtag(self, tag):
        self._in_token = False

    def handle_data(self, text):
        if self._in_token:
            self.texts[-1] += text


@pytest.fixture
def report(checkpoint, model, tmp_path):
    """`report(ids, *flags)` writes page.html, and gives the float64 gates of each stream."""

    def write(ids, *flags):
        ids = np.array(ids)
        _, hidden = model.inputs(np.random.default_rng(0), ids.shape)
        np.save(tmp_path / "h.npy", hidden)
        flags += ("--ids", ids.tolist(), "--hidden", "h.npy", "--report", "page.html")
        engram("run", checkpoint, *flags, cwd=tmp_path)
        return model.gates(ids, hidden).reshape(ids.size, -1).T.ravel()

    return write


@pytest.fixture
def tokenizer(tmp_path):
    """Tokens 0 to 3 are TEXTS. 4 is a line break, and 5 the first byte of a character."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    words = [spell(text)[0][0] for text in [*TEXTS, "\n"]] + [spell("猫")[0][0][0]]
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([TEXTS[3]])
    tokenizer.save(str(tmp_path / "words.json"))
    return tmp_path / "words.json"


def test_gates_and_stages(report, model, device, tmp_path):
    gates = report([[3, 1, 4], [1, 5, 9]], "--device", device)
    html = (tmp_path / "page.html").read_text()
    assert Page(html).gates == pytest.approx(gates, abs=1e-3)
    assert "".join(Page(html).texts).split() == list("314159") * model.streams
    for stage in ("Hash", "Fetch and dequantize", "Projection", "Gate and convolution", "Whole"):
        assert re.search(rf'{stage}[^<]*<td class="time">[\d.]+ (µs|ms|s)<', html)


@pytest.mark.foreign
def test_in_a_browser(report, model, tokenizer, tmp_path):
    from matplotlib.image import imread

    gates = report(range(7), "--tokenizer", tokenizer)
    picture = tmp_path / "page.png"
    flags = ["--dump-dom", f"--screenshot={picture}", "--window-size=1400,1000"]
    line = [*chromium(tmp_path), *flags, (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(line, capture_output=True, text=True, check=True).stdout)

    assert page.texts == [*TEXTS, "↵\n", r"\xE7", " 6 "] * model.streams
    assert not page.tags & {"script", "img", "link", "iframe"}
    # The longest token's background is its gate's share of the colour, over white.
    colours, areas = np.unique(imread(picture)[..., :3].reshape(-1, 3), axis=0, return_counts=True)
    for gate in gates.reshape(model.streams, -1)[:, TEXTS.index(MARKUP)]:
        shade = 1 + gate * (np.array([255, 110, 30]) / 255 - 1)
        assert areas[np.abs(colours - shade).max(1) < 0.01].sum() > 2000


@pytest.mark.parametrize(
    "text",
    [
        '{"model": 3}',
        '{"model": {"vocab": {"a": 1e60}}}',
        '{"model": {"vocab": {}}, "added_tokens": [{"id": 0.5, "content": "a"}]}',
    ],
)
def test_a_damaged_tokenizer_is_named(checkpoint, tmp_path, text):
    (tmp_path / "words.json").write_text(text)
    flags = ("--ids", 1, "--report", "page.html", "--tokenizer", "words.json")
    message = engram_error("run", checkpoint, *flags, cwd=tmp_path)
    assert "words.json: this is not a tokenizer.json" in message
