import torch
from spirals import network, points

import itw

torch.manual_seed(0)
train, validation, model = points(6400), points(1000), network()

config = {
    "optimizer": "sgd",
    "optim_lr": 0.03,
    "optim_momentum": 0.9,
    "global_batch_size": 64,
    "shuffle_train": False,
    "loss": "cross_entropy",
}
trainer = itw.TorchTrainer(config, epochs=4, model=model, random_seed=0)
if __name__ == "__main__":
    trainer.execute(train, validation)
