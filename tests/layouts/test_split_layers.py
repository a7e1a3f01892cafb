"""Tensor parallelism: plans of users and of transformers, and plans that would be wrong."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import itw
from tests.layouts import models as m
from tests.support import problems as p
from tests.support.needs import need_module


def split(plan=None, workers=2, **options):
    return {"name": "fsdp", "tensor_parallel": workers, "tensor_plan": plan, **options}


def language_model(family="Llama", lora=False, **sizes):
    import transformers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, **sizes}
    sizes |= {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = getattr(transformers, f"{family}Config")(pad_token_id=20, eos_token_id=1, **sizes)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    if lora:
        import peft

        adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, adapters)
    return model


TOKENS = torch.randint(31, (23, 5), generator=torch.Generator().manual_seed(0))
SENTENCES = [{"input_ids": row, "labels": row} for row in TOKENS]


class Shapes(itw.Callback):
    def on_step_end(self, trainer):
        self.held = {name: tuple(each.shape) for name, each in trainer.model.named_parameters()}


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, {"blocks": ["LlamaDecoderLayer"]}),
        ({"tie_word_embeddings": True}, {"shard_size": 2}),
        ({"lora": True}, {}),
        ({"family": "Qwen3"}, {}),  # It normalises each head.
        ({"family": "Phi3"}, {}),  # Its projections are fused.
    ],
    ids=["llama", "tied", "lora", "qwen3", "phi3"],
)
def test_a_language_model_with_its_own_plan(four, tmp_path, options, layout):
    need_module("peft")

    def work():
        for steps, strategy in ((1, split(**layout)), (2, "ddp"), (3, split(**layout))):
            saving = {"checkpoints_location": "saved", "resume": "auto", "callbacks": [Shapes()]}
            trainer = m.trainer(
                strategy, language_model(**options), 1, {"max_steps": steps}, **saving
            )
            weights, _ = p.fit(trainer, SENTENCES)
        return weights, saving["callbacks"][0].held

    model, updates = language_model(**options), TOKENS.split(m.UPDATE)
    expected, _ = p.plain_loop(model, updates, loss=lambda lm, x: lm(x, labels=x).loss, clip=0.5)
    for weights, held in four(work):
        p.assert_same(weights, expected)
        assert (16, 12) in {shape for name, shape in held.items() if "down_proj" in name}
    assert "Warning" not in four.output
    if not options:
        itw.export_weights(tmp_path / "saved", tmp_path / "exported")
        p.assert_same(type(model).from_pretrained(tmp_path / "exported").state_dict(), expected)


class Attention(nn.Module):
    """It reshapes by its number of heads, as most hand-written attention does."""

    def __init__(self, dropout=0.0, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.n_heads, self.dropout = 2, dropout
        self.table = nn.Embedding(7, 8, padding_idx=5)
        self.inner = nn.ModuleList(
            [nn.Linear(8, 24)] if fused else (nn.Linear(8, 8) for _ in "qkv")
        )
        self.out = nn.Linear(8, 7)

    def forward(self, tokens):
        x = self.table(torch.stack([tokens, tokens // 2, tokens // 3], 1))
        qkv = torch.cat([layer(x) for layer in self.inner], -1).chunk(3, -1)
        qkv = (each.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for each in qkv)
        mixed = functional.scaled_dot_product_attention(
            *qkv, dropout_p=self.dropout * self.training
        )
        return self.out(mixed.transpose(1, 2).flatten(2)).mean(1)


ATTENTION = {"inner.*": "colwise", "out": "rowwise"}


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(
        nn.Embedding(7, 4), nn.Unflatten(1, (1, 4)), layer, nn.Flatten(), nn.Linear(4, 7)
    )


def chain():
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes) for sizes in ((5, 6), (6, 8), (8, 5), (5, 7))]
    return nn.Sequential(nn.Embedding(7, 5), *(each for x in layers for each in (x, nn.Tanh())))


@pytest.mark.parametrize(
    ("build", "plan"),
    [
        (Attention, ATTENTION | {"table": "rowwise"}),
        (lambda: Attention(fused=True), ATTENTION | {"inner.*": "colwise_gather_output"}),
        (p.Tied, {"output": "colwise", "frozen": "colwise", "hidden": "rowwise"}),
        (encoder, {"2.linear1": "colwise", "2.linear2": "rowwise"}),
        (chain, {0: "colwise", 1: "colwise", 3: "colwise", 5: "rowwise", 7: "rowwise"}),
    ],
    ids=["heads", "fused", "tied", "torch's encoder", "any order"],
)
def test_a_plan_of_the_users(four, build, plan):
    def work():
        trainer = m.trainer(split(plan), model := build())
        weights, history = p.fit(trainer, p.tokens(), p.tokens(5))
        return weights, history.validation_loss.item(), model(p.tokens()[:][0]).detach()

    expected, _ = m.plain(model := build(), p.tokens())
    for weights, loss, afterwards in four(work):
        p.assert_same(weights, expected)
        p.assert_same(afterwards, model(p.tokens()[:][0]))
        assert loss == pytest.approx(p.cross_entropy(model, p.tokens(5)[:]).item())


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Linear(8, 3), nn.Dropout(0.2))


def test_a_derivative_of_the_output_with_respect_to_the_input(four):
    def loss(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model[:3](inputs).sum(), inputs, create_graph=True)
        return (slope**2).mean() + p.cross_entropy(model[:3], batch)

    class Slopes(itw.TorchTrainer):
        def compute_loss(self, batch):
            return loss(self.model, batch)

    strategy = split({0: "colwise", 2: "rowwise"}, 4)
    for weights, _ in four(lambda: p.fit(m.trainer(strategy, mlp(nn.Tanh()), kind=Slopes))):
        p.assert_same(weights, m.plain(mlp(nn.Tanh()), p.data(), loss=loss)[0])


def test_dropout_matches_one_process_outside_a_split_region_and_warns_inside(four, here):
    strategy = split({0: "colwise", 2: "rowwise"})
    weights, _ = four(lambda: p.fit(m.trainer(strategy, mlp(nn.Tanh()))))[0]
    p.assert_same(weights, p.fit(m.trainer("none", mlp(nn.Tanh())))[0])
    assert "Warning" not in four.output
    four(lambda: p.fit(m.trainer(split(ATTENTION), Attention(dropout=0.5)), p.tokens()))
    assert four.output.count("drawn between a colwise layer and a rowwise one") == 1


def test_heads_of_a_language_model_that_do_not_divide(four):
    def work():
        with pytest.raises(itw.ConfigurationError, match="k_proj has 2 heads, .*allows: 1, 2\\."):
            p.fit(m.trainer(split(None, 4), language_model()), SENTENCES)

    need_module("transformers")
    four(work)


@pytest.mark.core
def test_plans_that_cannot_be(four):
    pair = {0: "colwise", 2: "rowwise"}

    def work():
        def refused(strategy, model, message, data=None):
            before = {name: weight.clone() for name, weight in model.state_dict().items()}
            with pytest.raises(itw.ConfigurationError, match=message):
                p.fit(m.trainer(strategy, model), data or p.data())
            p.assert_same(model.state_dict(), before, 0)

        refused(split(), mlp(), "needs a tensor_plan.*Choose from: 0, 1\\.")
        refused(split({"blocks.*.upp": "colwise"}), m.Net(), r"upp' matches no .*blocks\.\*\.up,")
        refused(split({"conv": "colwise"}), m.Net(), "matches conv, a Conv1d. Only a plain")
        refused(split({"2.self_attn.out_proj": "rowwise"}), encoder(), "that the model calls")
        refused(split({"output": "colwise", "embedding": "colwise"}), p.Tied(), "same direction")
        refused(split(ATTENTION, 4), Attention(), "has n_heads 2, .*allows: 1, 2\\.")
        refused(split(pair), p.network(), "0 has 7 output features, .*allows: 1, 7\\.")
        refused(split({2: "colwise"}, 4), p.network(), "2 has only 3 .*allows: 1, 2, 3\\.")
        # These two have valid shapes, and would train something else in silence.
        changes = "output of the model changes by .*colwise_gather_output"
        refused(split(pair), mlp(nn.Softmax(1)), changes)
        refused(split(ATTENTION), Attention(fused=True), changes, p.tokens())
        refused(split(pair), mlp(nn.LayerNorm(8)), "the model fails when it is split")

        with itw.get_strategy(split(pair)) as strategy:
            with pytest.raises(itw.StrategyError, match="Set tensor_parallel on the strategy"):
                strategy.distributed(mlp(), None, tensor_parallel=4)
            model, optimizer, _ = strategy.distributed(model := mlp(nn.Tanh()).eval(), p.sgd(model))
            with strategy.no_sync():
                strategy.backward(p.cross_entropy(model, p.data()[:]))
            with pytest.raises(itw.UnsupportedError, match="or strategy.clip_grad_norm_"):
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            with pytest.raises(itw.StrategyError, match="last backward pass ran inside no_sync"):
                optimizer.step()

    four(work)


def test_a_token_past_the_end_of_a_split_table_is_an_error(four):
    def work():
        data = TensorDataset(torch.full((10,), 7), torch.zeros(10, dtype=torch.int64))
        with pytest.raises(IndexError):
            p.fit(m.trainer(split({"table": "rowwise"}), Attention()), data)

    assert four(work) == [None] * 4
