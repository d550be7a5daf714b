"""sentence-transformers' trainer, whose loss calls the model once for each column."""

import transformers
from common import (
    WORDS,
    draw_text,
    list_arguments,
    make_tokenizer,
    parse_for_trainer,
    train,
)
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import (
    MultipleNegativesRankingLoss,
)

flags = parse_for_trainer()
transformers.set_seed(0)
config = transformers.BertConfig(
    vocab_size=WORDS,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
start = str(flags.folder / f"start{id(config)}")
transformers.BertModel(config).save_pretrained(start)
make_tokenizer(model_max_length=64).save_pretrained(start)
model = SentenceTransformer(start, device="cpu")
rows = [{"anchor": draw_text(n), "positive": draw_text(-n - 1)} for n in range(128)]
arguments = list_arguments(flags, rows=8) | {"ddp_find_unused_parameters": True}
trainer = SentenceTransformerTrainer(
    model,
    SentenceTransformerTrainingArguments(**arguments),
    Dataset.from_list(rows),
    loss=MultipleNegativesRankingLoss(model),
)
train(trainer, flags)
