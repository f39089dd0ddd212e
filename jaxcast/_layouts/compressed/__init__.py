"""The layout "compressed-tensors", which Transformers and vLLM read."""

METHOD = "compressed-tensors"
#: The entry of config.json that describes it, which `save` also puts in the file's metadata.
CONFIG_KEY = "quantization_config"
