"""Files of named tensors: NumPy, safetensors, torch and HugeCTR."""
