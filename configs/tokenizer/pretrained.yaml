kind: pretrained
name: openai-community/gpt2
