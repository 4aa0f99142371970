"""What a model is, read without torch: its files, config, tokenizer, template and fingerprint."""
