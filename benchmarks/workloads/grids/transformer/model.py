from transformers import BertConfig, BertForSequenceClassification


def build_model(vocabulary_size, width):
    return BertForSequenceClassification(
        BertConfig(
            vocab_size=vocabulary_size,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=16,
            num_labels=10,
        )
    )
