"""What a Hugging Face model costs in GPU memory, as SGLang 1.0.1 lays it out.

fields        a JSON file's fields, each checked as it is read
families      the architectures that are covered: how their configs read, and what SGLang chooses for them
layers        the kinds of attention and state: what each caches, and its weights
sparse        the same for sparse and compressed attention
mixers        a config -> each layer's attention and state
model         a config or folder -> Model
checkpoint    a folder or a Hugging Face id -> the config, and the sizes of the tensors
quantization  a config -> how each projection is packed
weights       the bytes that a Model's weights take on each GPU
"""
