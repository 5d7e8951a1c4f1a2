"""Tells a file's format from its name."""

from pathlib import Path

PLAIN = (".txt", ".text", ".md", ".rst")
TEXT = (*PLAIN, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
IDS = (".npy", ".bin")
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2", ".lz4", ".zip", ".tar", ".tgz", ".7z", ".rar")
KINDS = f"text ({', '.join(TEXT)}) or token ids ({', '.join(IDS)})"


def kind_of(name: str) -> str:
    """Returns the file's last suffix that is not a compression's."""
    suffixes = [suffix.lower() for suffix in Path(name).suffixes]
    return next((suffix for suffix in reversed(suffixes) if suffix not in COMPRESSED), "")


def is_compressed(name: str) -> bool:
    return name.lower().endswith(COMPRESSED)


def is_data(path: Path) -> bool:
    return kind_of(path.name) in (*TEXT, *IDS) or is_compressed(path.name)
