add_custom_target(programs ALL DEPENDS llama-server llama-cli llama-bench llama-perplexity llama-quantize llama-gguf-split)
