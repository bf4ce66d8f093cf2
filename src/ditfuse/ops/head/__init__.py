"""The ops of the head template: rotary embeddings, with or without a norm before them."""
