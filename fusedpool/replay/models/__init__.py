"""What a Hugging Face model costs in GPU memory, as SGLang 1.0.1 lays it out.

fields      a JSON file's fields, each checked as it is read
families    the architectures that are covered, and the defaults that their configs leave out
layers      the kinds of layer: what each caches, and its weights
model       a config or folder -> Model
weights     the bytes that a Model's weights take on each GPU
"""
