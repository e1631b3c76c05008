"""Teaches a model facts by training only the Engram rows that their words read.

    python teach_facts.py MODEL FACTS OVERLAY [STEPS]

Each line of FACTS is a prompt, a tab, and what is to follow it. OVERLAY gets the rows, and the
model's files are left alone. The rows recall a fact only after the words that they were taught.
"""

import sys
from pathlib import Path

import torch
import transformers

from flash_engram.transformers import from_pretrained, save_overlay, train_rows

IGNORED = -100  # a label that counts for nothing in the loss


def main(path: str, facts: str, overlay: str, steps: str = "100") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    lines = [line for line in Path(facts).read_text().splitlines() if line.strip()]
    prompts, answers = zip(*(line.split("\t") for line in lines), strict=True)
    asked = tokenizer(list(prompts)).input_ids
    told = tokenizer([" " + answer for answer in answers], add_special_tokens=False).input_ids
    examples = [
        {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}
        for prompt, answer in zip(asked, told, strict=True)
    ]

    model = from_pretrained(path, table="disk", device_map="auto").requires_grad_(False)
    count = train_rows(model, [example["input_ids"] for example in examples])
    rows = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(rows, lr=0.05)
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(examples).to(model.device)
    for _ in range(int(steps)):
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save_overlay(model, overlay)
    print(f"{overlay} holds {count} rows")

    # Elsewhere: from_pretrained(path, engram={"overlay": overlay}), or Layer.load(overlay=).
    for prompt, ids, answer in zip(prompts, asked, told, strict=True):
        given = torch.tensor([ids], device=model.device)
        tokens = model.generate(given, max_new_tokens=len(answer), do_sample=False)
        print(prompt, "->", tokenizer.decode(tokens[0, len(ids) :]).strip())


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
