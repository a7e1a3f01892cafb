import pytest

import itw
from itw import TrainingConfiguration


def test_defaults():
    config = TrainingConfiguration()
    assert (config.batch_size, config.loss, config.optimizer) == (32, "cross_entropy", "adam")
    assert (config.optim_lr, config.optim_momentum, config.optim_weight_decay) == (1e-3, 0.9, 0)
    assert config.shuffle_train and not config.shuffle_validation and config.grad_clip_norm is None


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, (32, 96)),
        ({"batch_size": 5}, (5, 15)),
        ({"global_batch_size": 10}, (4, 10)),
        ({"global_batch_size": 10, "batch_size": None}, (4, 10)),
        ({"global_batch_size": 10, "batch_size": 2}, (2, 10)),
    ],
)
def test_one_batch_size_gives_the_other(given, sizes):
    assert TrainingConfiguration(given).batch_sizes(workers=3) == sizes


def test_names_in_any_case_an_alias_and_own_keys():
    config = TrainingConfiguration(
        {"Optimizer": "AdamW", "lr": "1e-2", "fc_lr": 3}, precision="BF16"
    )
    assert (config.optimizer, config.precision) == ("adamw", "bf16")
    assert (config.optim_lr, config.lr, config.fc_lr) == (0.01, 0.01, 3)
    assert TrainingConfiguration(learning_rate=2, own_keys=["learning_rate"]).learning_rate == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optim_lrr": 1}, r"Did you mean 'optim_lr'\? .*own_keys: \[optim_lrr\]"),
        ({"learning_rate": 1}, "Did you mean 'optim_lr'"),
        ({"batch-size": 1}, "Did you mean 'batch_size'"),
        ({"gobal_batch_szie": 1}, "Did you mean 'global_batch_size'"),
        ({"lr": 1, "optim_lr": 2}, "given twice"),
        ({"batch_size": 0}, "batch_size: Input should be greater than 0"),
        ({"batch_size": True}, "batch_size: Input should be a number"),
        ({"optim_lr": "0,001"}, "optim_lr: .*decimal point"),
        ({"optim_lr": float("nan")}, "optim_lr: Input should be a finite"),
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'.*bce_logits, cross_entropy"),
        ({"optimizer": "lion"}, "Unknown optimizer 'lion'.*adadelta.*rmsprop.*sgd"),
        ({"lr_scheduler": {"name": "cosine", "warmup": 5}}, "Unknown setting 'warmup'"),
        ({"on_nonfinite": "ignore"}, "'raise' or 'skip'"),
        ([1], "must be a mapping"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(given, message):
    with pytest.raises(itw.ConfigurationError, match=message):
        TrainingConfiguration(given)


def test_assignment_is_checked_too():
    config = TrainingConfiguration()
    config.lr = "0.5"
    assert config.optim_lr == 0.5
    with pytest.raises(itw.ConfigurationError, match="max_steps"):
        config.max_step = 3


def test_exponents_are_floats_in_a_file_and_in_an_override(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("epochs: 1\noptim_lr: 1e-3\noptim_options: {eps: 1e-8}\n")
    (tmp_path / "bare.yaml").write_text("epochs: 1\n")
    words = ["lr=1e-3", "optim_options.eps=1e-8"]
    overridden = itw.ScriptParser(tmp_path / "bare.yaml").parse_args(words).config
    for config in (TrainingConfiguration.from_file(file), overridden):
        assert (config.optim_lr, config.optim_options) == (0.001, {"eps": 1e-8})


def test_an_error_in_a_file_names_the_file(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("batch_size: many\n")
    with pytest.raises(itw.ConfigurationError, match=r"config\.yaml: batch_size"):
        TrainingConfiguration.from_file(file)


def test_a_subclass_declares_keys_and_the_users_object_is_not_changed():
    class Own(TrainingConfiguration):
        momentum: float = 0.5

    config = Own(global_batch_size=8)
    trainer = itw.TorchTrainer(config, 1)
    trainer.config.momentum = "0.1"
    assert (type(trainer.config), trainer.config.momentum, config.momentum) == (Own, 0.1, 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"strategy": "horovd"},
            "Did you mean 'horovod'.*accelerate, ddp, deepspeed, fsdp, horovod",
        ),
        ({"strategy": {"zero_stage": 3}}, "needs a name"),
        ({"strategy": {"name": "ddp", "bucket_mb": 3}}, "Unknown setting 'bucket_mb'"),
        ({"strategy": "presets/none.yaml"}, r"presets/none\.yaml"),
        ({"epochs": -1}, "epochs: Input should be greater"),
        ({"metrics": [print]}, "must map names to metrics"),
    ],
)
def test_bad_trainer_arguments(arguments, message):
    with pytest.raises(itw.ConfigurationError, match=message):
        itw.TorchTrainer({}, **{"epochs": 1, **arguments})
