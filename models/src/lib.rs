//! Hugging Face models as Shardwright graphs, with their weights and tokenizers.
