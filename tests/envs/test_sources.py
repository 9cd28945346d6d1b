import datasets
import pytest

from whyrl.envs.sources import read_source
from whyrl.errors import InputError


@pytest.mark.parametrize(
    ("source", "request_made"),
    [
        ("lab/sums", ("lab/sums", None, "test")),
        ("lab/sums:hard", ("lab/sums", "hard", "test")),
        ("lab/sums:train[:100]", ("lab/sums", None, "train[:100]")),
        ("lab/sums:hard:dev", ("lab/sums", "hard", "dev")),
        ("lab/sums::extra", ("lab/sums", None, "extra")),
        ("gsm8k", ("openai/gsm8k", "main", "test")),
        ("gsm8k:train", ("openai/gsm8k", "main", "train")),
        ("AIME24", ("HuggingFaceH4/aime_2024", None, "train")),
    ],
)
def test_what_is_asked_of_the_hub(monkeypatch, source, request_made):
    def echo(name, config, split):
        return datasets.Dataset.from_list([{"name": name, "config": config, "split": split}])

    monkeypatch.setattr(datasets, "load_dataset", echo)
    assert tuple(read_source(source, "test")[0].values.values()) == request_made


def test_folders_go_through_the_real_library(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    splits = {split: datasets.Dataset.from_list([{"prompt": split}]) for split in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for split, dataset in splits.items():
        dataset.to_parquet(tmp_path / "files" / f"{split}.parquet")
    for folder in ("saved", "files"):
        assert read_source(str(tmp_path / folder), "train")[0].values == {"prompt": "train"}
        assert read_source(f"{tmp_path / folder}:test", "train")[0].values == {"prompt": "test"}
        with pytest.raises(InputError, match="could not load the `dev` split"):
            read_source(str(tmp_path / folder), "dev")


@pytest.mark.parametrize(
    ("source", "message"),
    [("data/train.jsonl", "no such file"), ("gsm8", "Did you mean `gsm8k`"), ("builtin:sum", "no such built-in")],
)
def test_unknown_sources(source, message):
    with pytest.raises(InputError, match=message):
        read_source(source, "train")
