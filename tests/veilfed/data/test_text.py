import zlib

import numpy as np
import pandas as pd
import pytest

from veilfed.data.loading import load_inputs
from veilfed.data.records import shape_of
from veilfed.data.tasks import task_for
from veilfed.data.text import words
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

FRAME = pd.DataFrame({"note": ["Good, GOOD film and more", None], "age": [1, 2]})


def task(**columns):
    return TaskPlan(label="y", classes=2, columns=columns)


def test_words_ignore_case_and_punctuation_in_any_script():
    found = words("Don\u2019t\u2014ÉTÉ, don't! 好看")
    assert [word.decode() for word in found] == ["dont", "été", "dont", "好", "看"]


def test_words_are_hashed_in_order_cut_and_padded():
    plan = task(note={"text": True, "length": 3, "buckets": 100})
    good, film = (zlib.crc32(word) % 99 + 1 for word in (b"good", b"film"))
    assert load_inputs(FRAME, plan).tolist() == [[good, good, film], [0, 0, 0]]
    assert task_for(plan).input_shape == (3,)


def test_text_beside_other_columns_gives_named_inputs():
    plan = task(note={"text": True, "length": 3}, age={"range": [0, 4]})
    shapes = {"tokens": (3,), "features": (1,)}
    assert shape_of(load_inputs(FRAME, plan)) == task_for(plan).input_shape == shapes


def test_a_named_tokenizer_encodes_the_column(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "Good": 2, "film": 3}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>").save_pretrained(
        tmp_path / "t"
    )
    plan = task(note={"text": True, "length": 4, "tokenizer": "t"})
    inputs = load_inputs(FRAME, plan, tmp_path)
    assert inputs["input_ids"].tolist() == [[2, 1, 1, 3], [0, 0, 0, 0]]
    assert np.array_equal(inputs["attention_mask"], inputs["input_ids"] > 0)
    assert shape_of(inputs) == task_for(plan).input_shape

    (tmp_path / "empty").mkdir()
    with pytest.raises(VeilfedError, match="'empty' cannot be loaded"):
        load_inputs(FRAME, task(note={"text": True, "tokenizer": "empty"}), tmp_path)
