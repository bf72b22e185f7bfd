"""Trains a small convolutional network with Lightning. Options are name=value."""

import sys

import lightning
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

options = dict(argument.split("=") for argument in sys.argv[1:])
option = options.get
parts = int(option("accumulate", 1))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, padding_mode=option("padding", "zeros")),
            nn.GroupNorm(2, 8, eps=float(option("eps", 1e-5))),
            nn.LeakyReLU() if "leaky" in options else nn.ReLU("inplace" in options),
            nn.MaxPool2d(2),
            nn.Dropout(float(option("dropout", 0))),
        )
        if "pool_first" in options:
            self.features[2], self.features[3] = self.features[3], self.features[2]
        self.head = nn.Linear(8 * 6 * 6, 5)

    def forward(self, images):
        features = self.features(images).flatten(1)
        return self.head(features.detach() if "detach" in options else features)

    def training_step(self, batch, index):
        images, labels = batch
        logits = self(images)
        if "spelled_loss" in options:
            loss = -logits.float().log_softmax(1).gather(1, labels[:, None]).mean()
        else:
            smoothing = float(option("smoothing", 0))
            loss = nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(
            self.parameters(),
            lr=0.02,
            momentum=float(option("momentum", 0.9)),
            nesterov="nesterov" in options,
            foreach="foreach" in options,
        )
        every = int(option("every", 100))
        if "lambda" in options:
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step // every))
        else:
            scheduler = lr_scheduler.StepLR(optimizer, every, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


lightning.seed_everything(0, verbose=False)
model = Classifier()
if "channels_last" in options:
    model = model.to(memory_format=torch.channels_last)
images = torch.rand(32, 3, 12, 12) - float(option("mean", 0.5))
data = TensorDataset(images, torch.randint(5, (32,)))
saving = [lightning.pytorch.callbacks.ModelCheckpoint(option("output"), "{epoch}", save_top_k=-1)]
trainer = lightning.Trainer(
    accelerator="cpu",
    precision="bf16-mixed" if option("dtype") == "bfloat16" else "32-true",
    max_epochs=20,
    accumulate_grad_batches=parts,
    gradient_clip_val=float(option("clip", 1.0)),
    num_sanity_val_steps=int(option("sanity", 4)),
    enable_checkpointing="output" in options,
    callbacks=saving if "output" in options else [],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
loader = DataLoader(data, 16 // parts, num_workers=int(option("workers", 0)))
checkpoint = option("resume") and f"{option('resume')}/epoch=0.ckpt"
trainer.fit(model, loader, DataLoader(data, 8), ckpt_path=checkpoint)
