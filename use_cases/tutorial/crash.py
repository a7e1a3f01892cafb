import os
import signal

from train import train, trainer, validation

import itw


class Crash(itw.Callback):
    def on_step_end(self, trainer: itw.TorchTrainer) -> None:
        if trainer.train_glob_step == 295 and trainer.strategy.global_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)


trainer.callbacks.append(Crash())
trainer.execute(train, validation)
