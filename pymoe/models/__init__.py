"""Which files a model's name stands for, and what this machine keeps of each model."""
