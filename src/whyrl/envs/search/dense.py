"""This retriever searches by embedding, comparing the query with every passage in a FAISS index."""

from itertools import islice
from pathlib import Path

import faiss
from rich.console import Console
from rich.progress import track

from whyrl.envs.search.passages import Encoder, Passage
from whyrl.envs.search.store import Store, build_once, damaged_cache_error

CHUNK = 2048  # The encoder gets this many passages at once.


class DenseRetriever:
    def __init__(self, store: Store, encoder: Encoder) -> None:
        self.store, self.encoder = store, encoder
        settings = [store.folder.name, encoder.identity]
        folder = build_once("dense", settings, self.build, f"Encoding {len(store):,} passages")
        self.identity = folder.name
        try:  # The index is memory-mapped where FAISS can, so that processes share it.
            self.index = faiss.read_index(str(folder / "index.faiss"), getattr(faiss, "IO_FLAG_MMAP_IFC", 0))
        except RuntimeError:
            raise damaged_cache_error(folder) from None

    def build(self, folder: Path) -> None:
        width = self.encoder.query("width").shape[1]
        # Half precision halves the memory, and moves a cosine only in its fourth decimal.
        index = faiss.IndexScalarQuantizer(width, faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT)
        passages, console = iter(self.store), Console(stderr=True)
        chunks = range(0, len(self.store), CHUNK)
        for _ in track(chunks, "Encoding", console=console, transient=True, disable=not console.is_terminal):
            index.add(self.encoder.passages([passage.line for passage in islice(passages, CHUNK)]))
        with (folder / "index.faiss").open("wb") as file:  # Through Python, a full disk raises OSError.
            faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]

    def search(self, query: str, count: int) -> list[Passage]:
        _, numbers = self.index.search(self.encoder.query(query), count)
        return [self.store[number] for number in numbers[0] if number >= 0]
