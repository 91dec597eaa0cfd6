"""A search over Hugging Face's Trainer. The model is tiny and untrained, so nothing is downloaded."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import tuner as tune
from tuner.integration.transformers import TuneReportCheckpointCallback, checkpoint_path

# The label is the parity of the first token.
samples = [{"input_ids": torch.tensor([index % 8, index // 8]), "labels": index % 2} for index in range(64)]
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def train(config):
    arguments = TrainingArguments(
        "output",
        learning_rate=config["lr"],
        num_train_epochs=4,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        BertForSequenceClassification(BertConfig(vocab_size=8, **sizes)),
        arguments,
        train_dataset=samples[:48],
        eval_dataset=samples[48:],
        callbacks=[TuneReportCheckpointCallback()],
    )
    trainer.train(resume_from_checkpoint=checkpoint_path())


results = tune.Tuner(
    train,
    param_space={"lr": tune.grid_search([1e-5, 1e-2])},
    tune_config=tune.TuneConfig(metric="eval_loss", mode="min", seed=0),
).fit()

best = results.get_best_result()
model = BertForSequenceClassification.from_pretrained(f"{best.checkpoint.path}/checkpoint")
print(f"Best loss: {best.metrics['eval_loss']:.3f} with {best.config}")
