import json
import os
import sys

import pexpect
import pytest

from rbln_cli import RequestError
from rbln_cli.cli.common.repl import Repl
from rbln_cli.cli.common.terminal import escape_controls
from rbln_cli.cli.common.typed_paths import dragged_paths, mentioned_images
from tests import tiny


class Terminal:
    def __init__(self, *arguments):
        env = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
        command = ["-m", "rbln_cli", "run", *map(str, arguments)]
        self.child = pexpect.spawn(
            sys.executable, command, env=env, encoding="utf-8", dimensions=(50, 300)
        )
        self.wait()

    def wait(self):
        """Until the line editor starts, which it announces by turning bracketed paste on."""
        self.child.expect_exact("\x1b[?2004h")
        return self.child.before

    def enter(self, keys):
        self.child.send(keys + "\r")
        return self.wait()


def test_a_chat_on_a_terminal(artifact, checkpoint, here):
    tiny.image(0).save("first.png")
    tiny.image(1).save("my cat.png")
    folder = artifact(
        "gemma3",
        max_seq_len=512,
        adapters={"a": tiny.save_adapter(checkpoint("gemma3"), here / "a")},
    )
    terminal = Terminal(folder, "--image", "first.png", "--max-new-tokens", 4, "--ignore-eos")
    assert "/retry" in terminal.enter("/help")
    assert "No such file" in terminal.enter("/image absent.png")
    assert "Attached my cat.png" in terminal.enter(r"/image my\ cat.png")
    assert "did you mean '/image'" in terminal.enter("/imge x")
    assert "Be [brief]" in terminal.enter("/system Be [brief]").rpartition("System prompt")[2]
    terminal.enter("hat?\x01W")  # Ctrl-A goes to the start of the line
    assert "18 image, 0 cached" in terminal.enter("/stats")
    terminal.enter("\x1b[A\x1b[A")  # two up, in the history
    assert "18 image, 0 cached" not in terminal.enter("/stats")
    assert "Adapter: a" in terminal.enter("/adapter a")
    assert "top_p cannot be" in terminal.enter("/set top_p 7")
    assert (
        "temperature 0.5" in terminal.enter("/set temperature 0.5").rpartition("max_new_tokens")[2]
    )
    terminal.enter("/retry")
    assert "Saved 4 messages" in terminal.enter("/save chat.json")
    saved = json.loads((here / "chat.json").read_text())
    assert [m["content"][-1]["text"] for m in saved["messages"][::2]] == ["What?", "What?"]
    terminal.enter("/clear")
    assert "nothing to retry" in terminal.enter("/retry")
    assert "Loaded 4 messages" in terminal.enter("/load chat.json")
    terminal.child.sendeof()
    terminal.child.expect(pexpect.EOF)
    assert terminal.child.wait() == 0


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(artifact, here):
    endless = tiny.save("llama", here / "endless", max_position_embeddings=1 << 17)
    terminal = Terminal(artifact(endless, max_seq_len=1 << 17), "--ignore-eos")
    terminal.child.send("Hi\r")
    terminal.child.expect_exact("\x1b[?2004l")
    terminal.child.read(200)
    terminal.child.sendintr()
    assert "Stopped" in terminal.wait()
    terminal.enter("/set max_new_tokens 2")
    terminal.enter("Again")
    assert "Saved 4 messages" in terminal.enter("/save chat.json")
    terminal.child.send("/exit\r")
    terminal.child.expect(pexpect.EOF)
    assert terminal.child.wait() == 0


@pytest.mark.parametrize(
    "typed",
    ["it's a cat.png", '"it\'s a cat.png"', r"it\'s\ a\ cat.png", "file://it%27s%20a%20cat.png"],
)
def test_a_dragged_path_is_found(typed, here):
    (here / "it's a cat.png").touch()
    assert dragged_paths(typed) == ["it's a cat.png"]


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("What's in my cat.PNG?", ["my cat.PNG"]),
        (r"Compare my\ cat.PNG with 'dog.jpg'.", ["my cat.PNG", "dog.jpg"]),
        ("file://my%20cat.PNG", ["my cat.PNG"]),
        ("Is .jpg smaller than absent.png, or hotdog.jpg?", []),
    ],
)
def test_an_image_is_found_in_a_sentence(typed, found, here):
    for name in ("my cat.PNG", "dog.jpg"):
        (here / name).touch()
    assert mentioned_images(typed) == found


def test_a_typed_image_gets_a_hint_until_it_is_attached(load, here, capsys):
    tiny.image().save(path := here / "a.png")
    session = Repl(load("gemma3", max_seq_len=512).chat(max_new_tokens=1), [])
    session.handle(f"{path} what is it?")
    assert f"write /image {path}" in capsys.readouterr().err and len(session.chat.messages) == 2
    session.handle(f"/image {path}")
    session.handle(f"And now {path}?")
    assert "write /image" not in capsys.readouterr().err
    with pytest.raises(RequestError, match="takes nothing"):
        session.handle("/retry in French")


def test_a_tiff_attaches_every_page_and_is_saved_so(load, here):
    tiny.image(0).save("scan.tif", save_all=True, append_images=[tiny.image(1)])
    session = Repl(load("gemma3", max_seq_len=512).chat(max_new_tokens=1), [])
    for line in ("/image scan.tif", "What?", "/save chat.json", "/load chat.json"):
        session.handle(line)
    pages = [image.image.tobytes() for image in session.chat.messages[0].images]
    assert pages == [tiny.image(seed).tobytes() for seed in (0, 1)]


def test_a_file_goes_with_the_first_message(artifact, here):
    (here / "a.txt").write_text("The tide.\n")
    terminal = Terminal(artifact("llama"), "--file", "a.txt", "--max-new-tokens", 1)
    assert "Attached a.txt" in terminal.child.before
    for line in ("Why?", "And?", "/save chat.json"):
        terminal.enter(line)
    terminal.child.close()
    messages = json.loads((here / "chat.json").read_text())["messages"]
    assert [m["content"][0]["text"] for m in messages[::2]] == ["The tide.\n\nWhy?", "And?"]


def test_control_characters_are_shown_not_obeyed():
    assert escape_controls("a\x1b]0;x\x07\r\n\t\x9b[b]") == "a\\x1b]0;x\\x07\n\t\\x9b[b]"
