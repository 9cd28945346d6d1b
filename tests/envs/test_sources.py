import datasets
import openpyxl
import pytest

from whyrl.envs.sources import read_source
from whyrl.errors import InputError
from whyrl.recipe.paths import file_or_name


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
def test_a_source_name_selects_the_hub_id_config_and_split(monkeypatch, source, request_made):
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


def test_a_saved_data_set_is_read_by_shard_split_and_slice(tmp_path):
    numbers = datasets.Dataset.from_dict({"n": list(range(6))})
    datasets.DatasetDict(aime=numbers).save_to_disk(tmp_path / "saved", num_shards={"aime": 3})
    for source, expected in [
        ("saved:aime", [0, 1, 2, 3, 4, 5]),
        ("saved:aime[1:3]", [1, 2]),
        ("saved/aime:[4:]", [4, 5]),
    ]:
        assert [row.values["n"] for row in read_source(file_or_name(source, tmp_path), "test")] == expected


def test_a_sheet_is_named_after_a_colon(tmp_path):
    book = openpyxl.Workbook()
    for title in ("train", "held out"):
        sheet = book.create_sheet(title)
        sheet.append(["prompt"])
        sheet.append([title])
    book.save(tmp_path / "sums.xlsx")
    assert read_source(file_or_name("sums.xlsx:held out", tmp_path), "test")[0].values == {"prompt": "held out"}


@pytest.mark.parametrize(
    ("source", "message"),
    [("data/train.jsonl", "no such file"), ("gsm8", "Did you mean `gsm8k`"), ("builtin:sum", "no such built-in")],
)
def test_an_unknown_source_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        read_source(source, "train")
