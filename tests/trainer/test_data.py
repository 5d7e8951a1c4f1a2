from itertools import islice

import numpy as np
import pytest
from transformers import ByT5Tokenizer

from trainer import InputError
from trainer.data import check_tokens, data_batches, open_bin, open_npy, tokenize

IDS = np.arange(5, 125)


def test_every_format_gives_the_same_ids(tmp_path):
    np.save(tmp_path / "flat.npy", IDS.astype(">i4"))
    np.save(tmp_path / "rows.npy", IDS.reshape(-1, 20))
    IDS.astype("<u2").tofile(tmp_path / "narrow.bin")
    IDS.astype("<u4").tofile(tmp_path / "wide.bin")
    files = [
        open_npy(tmp_path / "flat.npy", 10),
        open_npy(tmp_path / "rows.npy", 10),
        open_bin(tmp_path / "narrow.bin", 131, None),
        open_bin(tmp_path / "wide.bin", 131, "uint32"),
        open_bin(tmp_path / "wide.bin", 100_000, None),
    ]
    assert [file.open().tolist() for file in files] == [IDS.tolist()] * 5
    with pytest.raises(InputError, match="probably wider"):
        open_bin(tmp_path / "wide.bin", 131, None)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (IDS + 100, "token id 224, but the model's ids are 0 to 130"),
        (-IDS, "token id -124"),
        (IDS / 2, "float64"),
        (IDS[:3], "has 3 tokens"),
        (IDS.reshape(-1, 15), "rows of 15 tokens"),
        (IDS.astype(object), "cannot be read"),
    ],
)
def test_bad_ids_are_refused(tmp_path, array, cause):
    np.save(path := tmp_path / "ids.npy", array)
    with pytest.raises(InputError, match=cause):
        check_tokens(open_npy(path, 10), path, 131, 10)


def test_text_reads_the_same_from_windows(tmp_path):
    text, path = "naïve café\nsecond line\n", tmp_path / "text.txt"
    for options in ({"encoding": "utf-8"}, {"encoding": "utf-8-sig", "newline": "\r\n"}):
        path.write_text(text, **options)
        assert bytes((tokenize(path, ByT5Tokenizer(), tmp_path / "ids").open() - 3).tolist()).decode() == text
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        path.write_text(text, encoding=encoding)
        with pytest.raises(InputError, match="Save it as UTF-8"):
            tokenize(path, ByT5Tokenizer(), tmp_path / "ids")


def test_each_epoch_has_every_sequence_once_in_an_order_of_its_own(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    tokens = open_npy(tmp_path / "ids.npy", 10)

    def starts(seed):
        return np.concatenate(list(islice(data_batches(tokens, 8, 10, seed), 3)))[:, 0].tolist()

    first, second = starts(0)[:12], starts(0)[12:]
    assert sorted(first) == sorted(second) == IDS[::10].tolist() and first != second
    assert starts(0) == starts(0) != starts(1)
