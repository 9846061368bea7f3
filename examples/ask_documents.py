"""Answers a question about a folder of text files, with three models behind one server.

    rbln serve minilm reranker smollm2 --truncate
    python examples/ask_documents.py docs "How do I resume a batch?"

The embedder finds likely passages, the reranker picks the best of those, and the chat model answers
from them. A request that names no model goes to the first one that suits its route.
"""

import argparse
import json
import os
import sys
import textwrap
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PASSAGE_CHARACTERS = 700
CANDIDATES, SOURCES = 32, 3
BATCH_SIZE = 512  # texts in one request


class Passage(NamedTuple):
    file: str
    text: str


def post(url: str, **body: Any) -> Any:
    headers = {"Authorization": f"Bearer {os.environ.get('RBLN_API_KEY', '')}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}")


def read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        sys.exit(f"{path} is neither UTF-8 nor UTF-16; save it as UTF-8")


def read_passages(folder: Path) -> list[Passage]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".txt", ".md"))
    return [
        Passage(str(path.relative_to(folder)), text)
        for path in filter(Path.is_file, files)
        for paragraph in read_text(path).split("\n\n")
        for text in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)
    ]


def embed(server: str, texts: list[str], prompt_name: str) -> np.ndarray:
    rows = []
    for first in range(0, len(texts), BATCH_SIZE):
        batch = texts[first : first + BATCH_SIZE]
        rows += post(f"{server}/embeddings", input=batch, prompt_name=prompt_name)["data"]
    vectors = np.array([row["embedding"] for row in rows])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def ask(server: str, passages: list[Passage], question: str) -> tuple[str, list[Passage]]:
    """The answer, and the passages that it was given."""
    vectors = embed(server, [passage.text for passage in passages], "document")
    cosines = vectors @ embed(server, [question], "query")[0]
    candidates = [passages[index] for index in np.argsort(-cosines)[:CANDIDATES]]

    documents = [passage.text for passage in candidates]
    ranking = post(f"{server}/rerank", query=question, documents=documents, top_n=SOURCES)
    sources = [candidates[result["index"]] for result in ranking["results"]]

    context = "\n\n".join(passage.text for passage in sources)
    messages = [{"role": "user", "content": f"{context}\n\nAnswer from the text above. {question}"}]
    reply = post(f"{server}/chat/completions", messages=messages, temperature=0, max_tokens=200)
    return reply["choices"][0]["message"]["content"], sources


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answers a question about .txt and .md files.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--server", default="http://127.0.0.1:8000/v1")
    arguments = parser.parse_args()
    if not (passages := read_passages(arguments.folder)):
        parser.error(f"{arguments.folder} has no text in a .txt or .md file")
    answer, sources = ask(arguments.server, passages, arguments.question)
    print(f"{answer}\n\nSources: {', '.join(dict.fromkeys(source.file for source in sources))}")
