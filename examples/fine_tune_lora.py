"""Fine-tunes a model with LoRA while its Engram table stays on the disk.

    python fine_tune_lora.py MODEL TEXTS OUT [STEPS]

TEXTS has one text on each line, and OUT gets the adapter. Under torchrun the ranks of a machine
share the table's page cache.
"""

import sys
from pathlib import Path

import peft
import transformers

from flash_engram.transformers import from_pretrained


def main(path: str, texts: str, out: str, steps: str = "200") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    lines = [line for line in Path(texts).read_text().splitlines() if line.strip()]
    examples = [tokenizer(line, truncation=True, max_length=1024) for line in lines]

    model = from_pretrained(path, table="disk")  # the one line that differs from any other model's
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    arguments = transformers.TrainingArguments(
        out,
        max_steps=int(steps),
        learning_rate=2e-4,
        per_device_train_batch_size=4,
        remove_unused_columns=False,
        report_to=[],
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, collator, examples)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
