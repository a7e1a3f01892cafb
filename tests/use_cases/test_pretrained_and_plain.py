"""The finetune, language_model and plain_loop use cases, run as a user runs them."""

import json
import math
import sys

import pytest
import torch
from PIL import Image

import itw
from tests.support.needs import need_module
from tests.support.processes import ROOT, run

WORDS = ["the", "digit", "a", "red", "green", "blue", "square", "zero", "one", "two", "three"]
OFFLINE = {"HF_HUB_OFFLINE": 1}


def script(name):
    return ROOT / "use_cases" / name / "train.py"


def save_tiny_models(folder):
    """Untrained, but with the real models' layers, so that the shipped name patterns apply."""
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[END]", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", eos_token="[END]"
    )
    small = {"hidden_size": 16, "num_attention_heads": 2, "vocab_size": len(vocabulary)}
    torch.manual_seed(0)
    made = {
        "image": hf.Dinov2Model(hf.Dinov2Config(image_size=56, **small)),
        "text": hf.BertModel(hf.BertConfig(num_hidden_layers=6, intermediate_size=16, **small)),
        "gpt": hf.GPT2LMHeadModel(
            hf.GPT2Config(n_layer=2, bos_token_id=2, eos_token_id=2, **small)
        ),
    }
    for name, model in made.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return made


@pytest.fixture
def tiny(tmp_path):
    need_module("transformers")
    return save_tiny_models(tmp_path)


def test_finetune_trains_only_what_is_not_frozen(pools, tiny, tmp_path):
    rows = ["image,caption"]
    for n in range(45):
        colour = ("red", "green", "blue")[n % 3]
        Image.new("RGB", (20 + n, 30), colour).save(tmp_path / f"{n}.png")
        rows.append(f"{n}.png,a {colour} square")
    (tmp_path / "captions.csv").write_text("\n".join(rows))
    # 36 training pairs in updates of 7: each epoch's last leaves a worker with a filler.
    pools[2].run_script(
        *(script("finetune"), "--strategy", "ddp", "--data", ".", "--output", "out"),
        *("image_tower=image", "text_tower=text", "global_batch_size=7", "epochs=3"),
        *("optim_lr=1e-2", "lr_scheduler=null"),
        cwd=tmp_path,
    )

    weights = itw.load_weights(tmp_path / "out" / "checkpoints")
    for tower, trained in (("image", {"10", "11"}), ("text", {"5"})):
        changed = [
            name
            for name, first in tiny[tower].state_dict().items()
            if not torch.equal(first, weights[f"{tower}.{name}"])
        ]
        blocks = {name.split(".")[2] for name in changed if name.startswith("encoder.")}
        assert blocks == trained
        assert not [name for name in changed if name.startswith(("embeddings", "pooler"))]
    recall = json.loads((tmp_path / "out" / "recall.json").read_text())
    assert recall["before"]["image_to_text"] < recall["after"]["image_to_text"] == 1
    assert Image.open(tmp_path / "out" / "retrieval.png").width > 500


def test_language_model_under_zero_3_exports_what_it_measured(pools, tiny, tmp_path, monkeypatch):
    need_module("deepspeed")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lines = [" ".join(["the"] * (1 + n % 9) + [WORDS[n % 5]]) for n in range(45)]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    pools[2].run_script(
        *(script("language_model"), "--data", "lines.txt", "--output", "out"),
        *("--strategy", ROOT / "strategies" / "deepspeed-zero3.yaml", "pretrained=gpt"),
        *("optim_lr=1e-2", "global_batch_size=8", "max_steps=4"),
        cwd=tmp_path,
    )

    monkeypatch.syspath_prepend(script("language_model").parent)
    from text import read_lines

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out" / "model")
    _, held_out = read_lines(tmp_path / "lines.txt", 40)

    def perplexity(model):
        # A line at a time, so that neither padding nor batch weights take part.
        losses = []
        for line in held_out:
            tokens = torch.tensor(tokenizer(f"[END] {line} [END]").input_ids)
            scores = model.eval()(tokens[None]).logits[0]
            each = torch.nn.functional.cross_entropy(scores[:-1], tokens[1:], reduction="none")
            losses += each.tolist()
        return math.exp(sum(losses) / len(losses))

    results = json.loads((tmp_path / "out" / "results.json").read_text())
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model")
    assert results["before"] == pytest.approx(perplexity(tiny["gpt"]), rel=1e-4)
    assert results["after"] == pytest.approx(perplexity(exported), rel=1e-4)
    assert results["after"] < 0.9 * results["before"]
    assert len(results["updates"]) == 4
    assert len(results["training_mib"]) == 2 and min(results["training_mib"]) > 100


@pytest.mark.parametrize(
    ("name", "key"), [("finetune", "text_tower"), ("language_model", "pretrained")]
)
def test_a_model_that_cannot_be_fetched_is_explained(name, key, tmp_path):
    need_module("transformers")
    need_module("mlxtend")
    words = (sys.executable, script(name), f"{key}=nobody/nothing")
    done = run(*words, cwd=tmp_path, env=OFFLINE, check=False)
    assert done.returncode == 1
    assert "Could not load 'nobody/nothing'" in done.output and "hf download" in done.output
    assert "Traceback" not in done.output


def test_both_plain_loops_agree_under_ddp_and_horovod(pools, tmp_path):
    need_module("horovod")
    need_module("mlxtend")
    weights = []
    for strategy in ("ddp", "horovod"):
        words = ("--strategy", strategy, "--output", strategy, "max_steps=12")
        pools[2].run_script(script("plain_loop"), *words, cwd=tmp_path)
        curves = json.loads((tmp_path / strategy / "accuracy.json").read_text())
        assert set(curves) == {"on_strategy", "decorated"}
        assert all(curve[-1] > 0.5 for curve in curves.values())
        weights += [torch.load(tmp_path / strategy / f"{loop}.pt") for loop in curves]
    for other in weights[1:]:
        torch.testing.assert_close(other, weights[0], atol=1e-5, rtol=0)

    # At a learning rate of 0, the result shows what the run started from.
    words = ("--output", "ddp", "--resume", "max_steps=1", "optim_lr=0", "loops=[decorated]")
    pools[1].run_script(script("plain_loop"), *words, cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "ddp" / "decorated.pt"), weights[1])
