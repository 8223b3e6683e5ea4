"""What a Hugging Face model costs in GPU memory, as SGLang 1.0.1 lays it out.

fields          a JSON file's fields, each checked as it is read
families        the architectures that are covered: how their configs read, and what SGLang chooses for them
parts           what a layer is made of: weights, caches and heads
mixers, sparse  a config -> the parts of each kind of attention and state
layers          a config -> the parts of each layer
model           a config or folder -> Model
checkpoint      a folder or a Hugging Face id -> the config, and the sizes of the tensors
quantization    a config -> how each projection is packed
weights         the bytes that a Model's weights take on each GPU
"""
